/* Answers a request from a store that defines get(), put() and erase(). */
#pragma once

heap_lock_t lock;

static __always_inline void answer(struct request *request)
{
	__u64 value = request->value;

	heap_lock(&lock);
	if (request->operation == GET)
		request->status = get(request->key, &value);
	else if (request->operation == PUT)
		request->status = put(request->key, value);
	else
		request->status = erase(request->key);
	heap_unlock(&lock);
	request->value = value;
}
