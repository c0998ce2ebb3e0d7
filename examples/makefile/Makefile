# clang -> ebpf-opt -> bpftool gen skeleton -> cc
CLANG ?= clang
EBPF_OPT ?= ebpf-opt
BPFTOOL ?= bpftool
BUILD ?= build
VPATH = ../../fixtures/src

$(BUILD)/loader: loader.c $(BUILD)/packed.skel.h
	$(CC) -Wall -I$(BUILD) $< -lbpf -o $@

$(BUILD)/%.bpf.o: %.c | $(BUILD)
	$(CLANG) -target bpf -O2 -g -idirafter /usr/include/$(shell uname -m)-linux-gnu -c $< -o $@

# The one new rule. The skeleton is made from its output.
$(BUILD)/%.opt.o: $(BUILD)/%.bpf.o
	$(EBPF_OPT) optimize $< -o $@

$(BUILD)/%.skel.h: $(BUILD)/%.opt.o
	$(BPFTOOL) gen skeleton $< name $* > $@

$(BUILD):
	mkdir -p $@

.DELETE_ON_ERROR:
.SECONDARY:
