/* The loader for kernel.h. It accepts connections, and serves those that the kernel lends it. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <bpf/bpf.h>
#include <bpf/btf.h>
#include <bpf/libbpf.h>

#include "connection.h"
#include "server.h"

/* How much is read from one client before the others get their turn. */
#define READ_BYTES (256 << 10)
#define LONGEST_REQUEST (1 << 30)
#define MOST_FUEL (1 << 23)

struct client {
	struct session session;
	struct buffer requests;
	/* How much of the session's replies the socket has taken. */
	__u64 sent;
	/* Zero if there is no such client. */
	__u64 cookie;
	/* Without programs, a socket is an ordinary one and is always ours. */
	bool has_programs, is_ours;
	/* Whether it is watched with WHILE_OURS, and whether the last read may have left bytes behind. */
	bool is_watched, may_have_more;
	bool has_hung_up, is_retried;
};

struct heap_allocator *heap_allocator;

static const struct protocol *protocol;
static struct bpf_object *object;
static volatile struct heap_control *control;
static int events, sockets_map, connections_map, descriptor_limit;

/* By descriptor. */
static struct client clients[MOST_CONNECTIONS];
static struct connection *connections;

/* Clients that wait for something that no event announces. */
static int retries[MOST_CONNECTIONS], retry_count;

static int must(int result, const char *action)
{
	if (result < 0)
		err(1, "cannot %s", action);
	return result;
}

static int set_option(int socket, int level, int name, int value)
{
	return setsockopt(socket, level, name, &value, sizeof(value));
}

static int watch(int operation, int descriptor, __u32 wanted)
{
	return epoll_ctl(events, operation, descriptor, &(struct epoll_event){ wanted, { .fd = descriptor } });
}

/* The kernel's own traffic makes a socket readable too, so only one that is ours is watched for that. */
#define WHILE_THEIRS (EPOLLET | EPOLLRDHUP)
#define WHILE_OURS (WHILE_THEIRS | EPOLLIN | EPOLLOUT)

static void check_programs(void)
{
	if (control->cancelled)
		errx(1, "a program was cancelled at line %llu, and may have left the heap half updated",
		     control->cancelled_line);
}

void wait_for_lock(heap_lock_t *lock)
{
	for (unsigned attempts = 1; !heap_trylock(lock); attempts++) {
		if (attempts % 4096 == 0) {
			check_programs();
			/* The holder may be a kernel thread that needs this processor. */
			usleep(1);
		}
	}
}

void *find_variable(const char *name)
{
	const struct btf *btf = bpf_object__btf(object);
	int id = must(btf__find_by_name_kind(btf, ".bss", BTF_KIND_DATASEC), "find the heap's variables");
	const struct btf_type *section = btf__type_by_id(btf, id);
	const struct btf_var_secinfo *variable = btf_var_secinfos(section);

	for (int left = btf_vlen(section); left; left--, variable++) {
		if (!strcmp(name, btf__name_by_offset(btf, btf__type_by_id(btf, variable->type)->name_off)))
			return (void *)(control->address + variable->offset - control->offset - HEAP__FRONT);
	}
	errx(1, "the object has no variable %s: it is for another server", name);
}

static void retry_soon(int socket)
{
	if (!clients[socket].is_retried)
		retries[retry_count++] = socket;
	clients[socket].is_retried = true;
}

/* Whether the socket has taken every reply that the kernel has queued for it. */
static bool has_caught_up(int socket)
{
	struct tcp_info info;
	socklen_t length = sizeof(info);
	int unacknowledged;

	/* In this order, an acknowledgement between the two can only make the sum too small. */
	return !getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length) &&
	       !ioctl(socket, SIOCOUTQ, &unacknowledged) &&
	       (__u32)(info.tcpi_bytes_acked + unacknowledged) == connections[socket].replied;
}

static void empty(struct buffer *buffer)
{
	free(buffer->start);
	*buffer = (struct buffer){};
}

static void free_blocks(struct connection *connection)
{
	heap_free(connection->inbox);
	heap_free(connection->unsent);
	connection->inbox = NULL;
	connection->unsent = NULL;
}

static void hang_up(int socket)
{
	struct client *client = &clients[socket];

	/* No program runs for it after this. */
	close(socket);
	bpf_map_delete_elem(connections_map, &client->cookie);
	free_blocks(&connections[socket]);
	if (client->session.state)
		protocol->forget(client->session.state);
	empty(&client->requests);
	empty(&client->session.replies);
	*client = (struct client){ .is_retried = client->is_retried };
}

static void take_over(int socket)
{
	struct connection *connection = &connections[socket];
	struct client *client = &clients[socket];

	if (connection->unsent)
		append(&client->session.replies, connection->unsent->bytes, connection->unsent->replies.length);
	if (connection->inbox)
		append(&client->requests, connection->inbox->unread.start, connection->inbox->unread.length);
	free_blocks(connection);
	client->is_ours = true;
}

static bool has_unread_bytes(int socket)
{
	struct connection *connection = &connections[socket];
	int waiting;

	if (!clients[socket].has_programs)
		return !ioctl(socket, SIOCINQ, &waiting) && waiting;
	return __atomic_load_n(&connection->received, __ATOMIC_ACQUIRE) != (LENT | connection->passed_from);
}

/* The next three return false if the connection has failed. */
static bool read_and_answer(int socket)
{
	struct client *client = &clients[socket];
	struct buffer *requests = &client->requests;
	struct text unread;

	client->may_have_more = false;
	if (has_unread_bytes(socket)) {
		static char bytes[READ_BYTES];
		ssize_t length = recv(socket, bytes, sizeof(bytes), 0);

		if (length < 0 && errno != EAGAIN)
			return false;
		if (length > 0) {
			connections[socket].passed_from += length;
			append(requests, bytes, length);
			client->may_have_more = true;
		}
	}
	unread = (struct text){ requests->start, requests->length };
	if (unread.length && !client->session.is_over)
		protocol->answer(&client->session, &unread);
	if (!unread.length || client->session.is_over)
		empty(requests);
	else if (unread.start != requests->start)
		memmove(requests->start, unread.start, requests->length = unread.length);
	return requests->length <= LONGEST_REQUEST;
}

static bool send_replies(int socket)
{
	struct client *client = &clients[socket];
	struct buffer *replies = &client->session.replies;

	if (replies->length && !has_caught_up(socket)) {
		retry_soon(socket);
		return true;
	}
	while (client->sent < replies->length) {
		ssize_t length = send(socket, replies->start + client->sent, replies->length - client->sent,
				      MSG_NOSIGNAL);

		if (length < 0) {
			/* A client that never quite catches up must not keep all that it was sent. */
			if (client->sent > replies->length / 2) {
				memmove(replies->start, replies->start + client->sent, replies->length -= client->sent);
				client->sent = 0;
			}
			return errno == EAGAIN;
		}
		client->sent += length;
		connections[socket].replied += length;
	}
	empty(replies);
	client->sent = 0;
	return true;
}

/* Gives the connection back, unless more has arrived. Arming the socket anew reports what has. */
static bool give_back_or_wait(int socket)
{
	struct connection *connection = &connections[socket];
	struct client *client = &clients[socket];
	__u64 read = connection->passed_from;
	bool is_idle = !client->requests.length && !client->session.replies.length &&
		       !client->session.state && !client->session.is_over;

	if (client->has_programs && is_idle &&
	    __sync_bool_compare_and_swap(&connection->received, LENT | read, read)) {
		client->is_ours = false;
		if (!client->is_watched)
			return true;
		client->is_watched = false;
		return !watch(EPOLL_CTL_MOD, socket, WHILE_THEIRS);
	}
	if (client->is_watched && !(client->may_have_more && has_unread_bytes(socket)))
		return true;
	client->is_watched = true;
	return !watch(EPOLL_CTL_MOD, socket, WHILE_OURS);
}

/* Does whatever the connection needs, which may be nothing. */
static void attend(int socket, __u32 happened)
{
	struct connection *connection = &connections[socket];
	struct client *client = &clients[socket];
	bool has_failed, is_finished;

	if (!client->cookie)
		return;
	if (happened & EPOLLRDHUP) {
		/* The event comes before the program has seen the last bytes. This waits for the socket's lock. */
		has_caught_up(socket);
		client->has_hung_up = true;
	}
	has_failed = happened & (EPOLLERR | EPOLLHUP) || connection->broken == client->cookie;
	if (!client->is_ours && __atomic_load_n(&connection->received, __ATOMIC_ACQUIRE) & LENT)
		take_over(socket);
	if (client->is_ours && !has_failed)
		has_failed = !read_and_answer(socket) || !send_replies(socket) || !give_back_or_wait(socket);

	is_finished = client->session.is_over ||
		      (client->has_hung_up && !(client->is_ours && has_unread_bytes(socket)));
	is_finished = is_finished && !client->session.replies.length;
	if (has_failed || (is_finished && has_caught_up(socket)))
		hang_up(socket);
	else if (is_finished)
		retry_soon(socket);
}

static int on_call(void *unused, void *descriptor, size_t size)
{
	attend(*(__u32 *)descriptor, 0);
	return 0;
}

static void attend_retries(void)
{
	int count = retry_count;

	/* Each adds at most itself again. */
	retry_count = 0;
	for (int index = 0; index < count; index++) {
		int socket = retries[index];

		clients[socket].is_retried = false;
		attend(socket, 0);
	}
}

static void welcome(int socket)
{
	struct client *client = &clients[socket];
	__u64 address = (__u64)&connections[socket];
	socklen_t length = sizeof(client->cookie);

	if (socket >= descriptor_limit || getsockopt(socket, SOL_SOCKET, SO_COOKIE, &client->cookie, &length)) {
		close(socket);
		return;
	}
	connections[socket] = (struct connection){ .descriptor = socket };
	set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
	/* The map refuses a socket whose client has already finished writing. */
	client->has_programs = !bpf_map_update_elem(connections_map, &client->cookie, &address, BPF_ANY) &&
			       !bpf_map_update_elem(sockets_map, &client->cookie, &socket, BPF_ANY);
	client->is_ours = client->is_watched = !client->has_programs;
	/* Setting this option shows the program the bytes that came before it. */
	if (set_option(socket, SOL_SOCKET, SO_RCVLOWAT, 1) ||
	    watch(EPOLL_CTL_ADD, socket, client->is_ours ? WHILE_OURS : WHILE_THEIRS))
		hang_up(socket);
}

static int map(const char *name)
{
	int descriptor = bpf_object__find_map_fd_by_name(object, name);

	if (descriptor < 0)
		errx(1, "the object has no map %s: it is not a guarded server", name);
	return descriptor;
}

static void attach(const char *name, int sockets)
{
	struct bpf_program *program = bpf_object__find_program_by_name(object, name);

	must(program ? bpf_prog_attach(bpf_program__fd(program), sockets, BPF_SK_SKB_STREAM_VERDICT, 0) : -1,
	     "attach a program");
}

static void load(const char *path)
{
	object = bpf_object__open(path);
	if (!object)
		errx(1, "cannot open %s, which must be an output of `ebpf-opt guard`", path);
	if (!bpf_object__find_map_by_name(object, ".data.guard"))
		errx(1, "%s has not been through `ebpf-opt guard`", path);
	if (bpf_object__load(object))
		err(1, "cannot load %s", path);
	must(heap_attach(map(".data.guard"), map(".bss")), "map the heap");
	control = mmap(NULL, sizeof(*control), PROT_READ | PROT_WRITE, MAP_SHARED, map(".data.guard"), 0);
	connections = heap_calloc(MOST_CONNECTIONS, sizeof(*connections));
	if (control == MAP_FAILED || !connections)
		errx(1, "cannot set up the heap");
	/* A packet full of long names that differ only at their ends takes more than the default. */
	control->fuel = MOST_FUEL;
	sockets_map = map("sockets");
	connections_map = map("connections");
	attach("on_request", sockets_map);
	attach("on_relay", map("relays"));
}

static void open_relay(int near)
{
	int pair[2], far = RELAYS + near;

	must(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), "make a relay");
	/* A reply counts against this until it is sent, and one slow client must not hold up the rest. */
	must(set_option(pair[0], SOL_SOCKET, SO_SNDBUFFORCE, INT_MAX / 2), "widen a relay");
	must(bpf_map_update_elem(map("relays"), &near, &pair[0], BPF_ANY), "add a relay");
	must(bpf_map_update_elem(map("relays"), &far, &pair[1], BPF_ANY), "add a relay");
	must(watch(EPOLL_CTL_ADD, pair[0], EPOLLERR), "watch a relay");
}

static int listen_at(struct sockaddr_in *address)
{
	int listener = must(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "make a socket");

	set_option(listener, SOL_SOCKET, SO_REUSEADDR, 1);
	must(bind(listener, (struct sockaddr *)address, sizeof(*address)), "bind the address");
	must(listen(listener, SOMAXCONN), "listen");
	must(watch(EPOLL_CTL_ADD, listener, EPOLLIN), "watch the listener");
	return listener;
}

static int start_ticking(void)
{
	struct timespec tenth = { .tv_nsec = 100000000 };
	int timer = must(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK), "make a timer");

	must(timerfd_settime(timer, 0, &(struct itimerspec){ tenth, tenth }, NULL), "start the timer");
	must(watch(EPOLL_CTL_ADD, timer, EPOLLIN), "watch the timer");
	return timer;
}

/* One descriptor is kept spare, so that a client too many can be accepted and closed. */
static void raise_descriptor_limit(void)
{
	struct rlimit limit;

	must(getrlimit(RLIMIT_NOFILE, &limit), "read the limit on files");
	limit.rlim_cur = limit.rlim_max < MOST_CONNECTIONS ? limit.rlim_max : MOST_CONNECTIONS;
	must(setrlimit(RLIMIT_NOFILE, &limit), "raise the limit on files");
	descriptor_limit = limit.rlim_cur - 1;
}

static _Noreturn void serve(int listener, int timer)
{
	struct ring_buffer *calls = ring_buffer__new(map("calls"), on_call, NULL, NULL);
	int ring = map("calls");

	must(calls ? watch(EPOLL_CTL_ADD, ring, EPOLLIN) : -1, "watch the programs");
	for (;;) {
		struct epoll_event ready[256];
		int count = epoll_wait(events, ready, 256, retry_count ? 1 : -1), socket;
		bool is_called = false, has_visitors = false, is_due = false;
		__u64 ticks;

		check_programs();
		for (struct epoll_event *event = ready; event < ready + count; event++) {
			if (event->data.fd == listener)
				has_visitors = true;
			else if (event->data.fd == ring)
				is_called = true;
			else if (event->data.fd == timer)
				is_due = read(timer, &ticks, sizeof(ticks)) > 0;
			else if (clients[event->data.fd].cookie)
				attend(event->data.fd, event->events);
			else
				errx(1, "a relay has failed");
		}
		/* These may close or open a descriptor that an event above still names. */
		if (is_called)
			ring_buffer__consume(calls);
		attend_retries();
		while (has_visitors && (socket = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0)
			welcome(socket);
		if (is_due)
			protocol->tick();
	}
}

int run_server(const struct protocol *served, int count, char **arguments)
{
	struct sockaddr_in address = { .sin_family = AF_INET };
	const char *host = count > 2 ? arguments[2] : "127.0.0.1";
	char *rest = "";
	long port = count > 3 ? strtol(arguments[3], &rest, 10) : served->usual_port;
	int listener;

	if (count < 2 || count > 4 || !inet_aton(host, &address.sin_addr) || *rest || port < 1 || port > 65535) {
		fprintf(stderr, "usage: %s GUARDED.o [IPV4-ADDRESS [PORT]]%s\n", arguments[0], served->more_usage);
		return 2;
	}
	address.sin_port = htons(port);
	protocol = served;
	raise_descriptor_limit();
	events = must(epoll_create1(0), "make an event queue");
	load(arguments[1]);
	for (int relay = 0; relay < RELAYS; relay++)
		open_relay(relay);
	protocol->start(object);
	listener = listen_at(&address);
	printf("listening on %s:%ld\n", host, port);
	fflush(stdout);
	serve(listener, start_ticking());
}
