/* eBPF has no floating point. So a score is a double's bits without the sign, negated if that was set.
 * Scores then compare as integers.
 */
#pragma once

#include "../tcp/text.h"

#define FRACTION_BITS 52
#define EXPONENT_BIAS 1023
#define LEADING_ONE (1ULL << FRACTION_BITS)
#define MOST_DIGITS 18

/* clang 14 crashes on __builtin_clzll(). */
static __always_inline __u64 leading_zeros(__u64 bits)
{
	bits |= bits >> 1, bits |= bits >> 2, bits |= bits >> 4;
	bits |= bits >> 8, bits |= bits >> 16, bits |= bits >> 32;
	return __builtin_popcountll(~bits);
}

/* The double that is nearest to the quotient of two numbers from 1 to 10^18. */
static __noinline __s64 divide(__u64 dividend, __u64 divisor)
{
	__u64 zeros = leading_zeros(dividend), divisor_zeros, exponent, bits = 0;

	/* The leading one of a mantissa lands in the exponent. */
	if (divisor == 1 && dividend < 2 * LEADING_ONE)
		return (EXPONENT_BIAS + 62 - zeros) * LEADING_ONE + (dividend << (zeros - 11));
	divisor_zeros = leading_zeros(divisor);
	dividend <<= zeros - 1;
	divisor <<= divisor_zeros - 1;
	exponent = EXPONENT_BIAS - 1 + divisor_zeros - zeros - ((dividend - divisor) >> 63);
	/* Long division, to one bit more than a double has. */
	while (bits < 2 * LEADING_ONE) {
		__u64 bit = dividend / divisor;

		bits = 2 * bits + bit;
		dividend = 2 * (dividend - bit * divisor);
	}
	/* A tie goes to the even neighbour. */
	return exponent * LEADING_ONE + (bits + (dividend || bits & 2)) / 2;
}

/* Reads a score such as -12.5, exactly as strtod() would. Returns false for every other form. */
static __noinline bool parse_plain_score(const struct text *text, __s64 *score)
{
	const char *next = text->start, *end = next + text->length;
	bool is_negative = next < end && *next == '-';
	__u64 digits = 0, scale = 0;

	next += is_negative;
	if (next == end || end - next > MOST_DIGITS || *next == '.')
		return false;
	for (; next < end; next++) {
		if (*next == '.' && !scale) {
			scale = 1;
		} else if (*next >= '0' && *next <= '9') {
			digits = digits * 10 + *next - '0';
			scale *= 10;
		} else {
			return false;
		}
	}
	*score = digits ? divide(digits, scale ? scale : 1) : 0;
	if (is_negative)
		*score = -*score;
	return true;
}

/* Returns false unless the score is a whole number of at most 53 bits. `size` has no sign. */
static __always_inline bool is_whole(__s64 score, __u64 *size)
{
	__u64 bits = score < 0 ? -score : score, mantissa = bits % LEADING_ONE + LEADING_ONE;
	__u64 dropped = EXPONENT_BIAS + FRACTION_BITS - (bits >> FRACTION_BITS);

	*size = 0;
	if (dropped > FRACTION_BITS || mantissa >> dropped << dropped != mantissa)
		return !score;
	*size = mantissa >> dropped;
	return true;
}
