"""The CUDA kernel that chooses each text's next token, and writes the next step's inputs.

It takes what `generation.sampling.Sampler` does. Where that sorts, this halves an interval of scores.
"""

THREADS = 1024
NAME = "next_token"
SOURCE = r"""
#define EACH(token) for (int token = threadIdx.x; token < vocabulary; token += THREADS)

__device__ unsigned mix(unsigned x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

// Floats as whole numbers of the same order.
__device__ unsigned rank_of(float x) {
    unsigned bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

__device__ float value_of(unsigned rank) { return __uint_as_float(rank >> 31 ? rank & 0x7FFFFFFFu : ~rank); }

struct Sum { __device__ double operator()(double a, double b) const { return a + b; } };
struct Max {
    __device__ unsigned long long operator()(unsigned long long a, unsigned long long b) const { return a > b ? a : b; }
};

// Gives every thread the result over all threads.
template <typename T, typename Join> __device__ T over_block(T own, Join join) {
    __shared__ T warps[32];
    for (int step = 16; step; step /= 2) own = join(own, __shfl_xor_sync(~0u, own, step));
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = own;
    __syncthreads();
    own = warps[threadIdx.x % 32];
    for (int step = 16; step; step /= 2) own = join(own, __shfl_xor_sync(~0u, own, step));
    return own;
}

// The greater score wins, and of equal ones the first token.
__device__ unsigned long long entry(float score, int token) {
    return (unsigned long long)rank_of(score) << 32 | ~(unsigned)token;
}

// The count of the tokens whose logit has at least this rank, or their mass.
__device__ double weight(const float* logits, int vocabulary, unsigned least, bool counts, float top, float heat) {
    float own = 0;
    EACH(token) if (rank_of(logits[token]) >= least) own += counts ? 1.0f : expf((logits[token] - top) / heat);
    return over_block((double)own, Sum());
}

// The highest rank from which on the tokens weigh at least `wanted`.
__device__ unsigned cutoff(const float* logits, int vocabulary, double wanted, bool counts, float top, float heat) {
    unsigned found = 0;
    for (unsigned bit = 0x80000000u; bit; bit /= 2)
        if (weight(logits, vocabulary, found | bit, counts, top, heat) >= wanted) found |= bit;
    return found;
}

extern "C" __global__ void __launch_bounds__(THREADS) next_token(
    const float* logits, const unsigned* seeds, long long* ids, long long* positions, long long* mask,
    long long* chosen, int vocabulary, int capacity, int step, int top_k, float temperature, float top_p) {
    int row = blockIdx.y;
    logits += (long long)row * vocabulary;
    unsigned long long best = 0;
    EACH(token) best = Max()(best, entry(logits[token], token));
    best = over_block(best, Max());
    if (temperature > 0) {
        float top = value_of(best >> 32);
        unsigned least = top_k > 0 && top_k < vocabulary ? cutoff(logits, vocabulary, top_k, true, top, 1) : 0;
        if (top_p < 1) {
            double wanted = fmax(top_p * weight(logits, vocabulary, least, false, top, temperature), 1e-30);
            least = max(least, cutoff(logits, vocabulary, wanted, false, top, temperature));
        }
        unsigned key = mix(mix(step) ^ seeds[row]);
        best = entry(value_of(0x007FFFFFu), 0);
        EACH(token) if (rank_of(logits[token]) >= least) {
            float uniform = ((mix(mix(token) ^ key) >> 9) + 0.5f) / 8388608.0f;
            best = Max()(best, entry((logits[token] - top) / temperature - logf(-logf(uniform)), token));
        }
        best = over_block(best, Max());
    }
    if (threadIdx.x == 0) {
        ids[row] = chosen[row] = ~(unsigned)best;
        // The mask's ones are at its end, and a text has one more of them than its last position.
        long long position = ++positions[row];
        if (position < capacity) mask[(long long)row * capacity + capacity - 1 - position] = 1;
    }
}
"""
