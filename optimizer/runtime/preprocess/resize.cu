// Resizes, frames and normalises a batch of RGB images of any sizes, with the filters of Pillow or OpenCV.
// The compiler is given FILTER, RADIUS, SMOOTH, CHANNELS_LAST, BGR, FILL and Value, an integer as wide as an input's.

// One image. The steps from a pixel to the next row's and the next column's may turn it upright.
struct Image {
    const unsigned char* origin;
    long long row_step, column_step, height, width, resized_height, resized_width, left, top;
};

__device__ float bilinear(float gap) { return 1 - gap; }

__device__ float bicubic(float gap) {
    const float a = SMOOTH ? -0.5f : -0.75f;
    return gap < 1 ? ((a + 2) * gap - (a + 3)) * gap * gap + 1 : (((gap - 5) * gap + 8) * gap - 4) * a;
}

__device__ float sinc(float x) { return x == 0 ? 1 : sinpif(x) / (3.14159265f * x); }

__device__ float lanczos(float gap) { return sinc(gap) * sinc(gap / 3); }

__device__ float level(float value) { return fminf(fmaxf(floorf(value + 0.5f), 0), 255); }

// The old pixels on one axis that a new one is made of.
struct Taps {
    int first, end;
    float centre, density;

    __device__ Taps(int place, int old_size, int new_size) {
        float ratio = (float)old_size / new_size, spread = SMOOTH ? fmaxf(ratio, 1) : 1;
        centre = (place + 0.5f) * ratio;
        density = 1 / spread;
        first = (int)fmaxf(centre - RADIUS * spread + 0.5f, 0);
        end = (int)fminf(centre + RADIUS * spread + 0.5f, old_size);
    }

    __device__ float weight(int place) const { return FILTER(fminf(fabsf(place + 0.5f - centre) * density, RADIUS)); }
};

// `table` has the input's value for each of the 256 levels of each of its channels.
extern "C" __global__ void resize(const Image* images, const Value* table, Value* batch, int height, int width) {
    int pixel = blockIdx.x * blockDim.x + threadIdx.x, area = height * width;
    if (pixel >= area) return;
    Image image = images[blockIdx.y];
    int x = pixel % width - image.left, y = pixel / width - image.top;
    float color[3] = {FILL};
    if (0 <= x && x < image.resized_width && 0 <= y && y < image.resized_height) {
        Taps rows(y, image.height, image.resized_height), columns(x, image.width, image.resized_width);
        float sum[3] = {}, total = 0;
        for (int row = rows.first; row < rows.end; ++row) {
            float line[3] = {}, line_total = 0;
            for (int column = columns.first; column < columns.end; ++column) {
                const unsigned char* old = image.origin + row * image.row_step + column * image.column_step;
                float weight = columns.weight(column);
                for (int c = 0; c < 3; ++c) line[c] += weight * old[c];
                line_total += weight;
            }
            // Pillow rounds between its two passes.
            float weight = rows.weight(row);
            for (int c = 0; c < 3; ++c) sum[c] += weight * (SMOOTH ? level(line[c] / line_total) : line[c] / line_total);
            total += weight;
        }
        for (int c = 0; c < 3; ++c) color[c] = level(sum[c] / total);
    }
    Value* own = batch + 3LL * area * blockIdx.y;
    for (int c = 0; c < 3; ++c) own[CHANNELS_LAST ? 3 * pixel + c : c * area + pixel] = table[256 * c + (int)color[BGR ? 2 - c : c]];
}
