/* The XDP program of a store that answers every request. */
#pragma once

#include "answer.h"

SEC("xdp")
int serve(struct xdp_md *ctx)
{
	struct request *request = request_of(ctx);

	if (!request)
		return XDP_PASS;
	answer(request);
	return reply(request);
}
