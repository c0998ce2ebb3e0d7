/* The XDP program of a store that defines get(), put() and erase(). */
#pragma once

heap_lock_t lock;

SEC("xdp")
int serve(struct xdp_md *ctx)
{
	struct request *request = request_of(ctx);
	__u64 value;

	if (!request)
		return XDP_PASS;
	value = request->value;
	heap_lock(&lock);
	if (request->operation == GET)
		request->status = get(request->key, &value);
	else if (request->operation == PUT)
		request->status = put(request->key, value);
	else
		request->status = erase(request->key);
	heap_unlock(&lock);
	request->value = value;
	return reply(request);
}
