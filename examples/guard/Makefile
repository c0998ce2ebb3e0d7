# The two TCP servers: clang -> ebpf-opt guard, and cc for each loader.
CLANG ?= clang
EBPF_OPT ?= ebpf-opt
BUILD ?= build
CFLAGS ?= -O2 -Wall

SERVERS = redis memcached
HEADER = $(BUILD)/ebpf_opt/heap.h
HEADERS = $(HEADER) $(wildcard *.h */*.h)

all: $(SERVERS:%=$(BUILD)/%.o) $(SERVERS:%=$(BUILD)/%-server)

$(HEADER):
	mkdir -p $(@D)
	$(EBPF_OPT) guard --header > $@

$(BUILD)/%.plain.o: %.c $(HEADERS)
	$(CLANG) -target bpf -mcpu=v3 -O2 -g -fno-builtin -I$(BUILD) -idirafter /usr/include/$(shell uname -m)-linux-gnu -c $< -o $@

$(BUILD)/%.o: $(BUILD)/%.plain.o
	$(EBPF_OPT) guard $< -o $@ --on-cancel drop --quiet

.SECONDEXPANSION:
$(BUILD)/%-server: tcp/server.c $$(wildcard $$*/*.c) $(HEADERS)
	$(CC) $(CFLAGS) -I$(BUILD) $(filter %.c,$^) -lbpf -o $@

.DELETE_ON_ERROR:
.SECONDARY:
