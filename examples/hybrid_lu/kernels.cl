/* OpenCL C 1.2. Matrices are row-major: each comes as a buffer, the index of its first entry, and its row pitch. */
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#define MATRIX(name) __global double *restrict name, long name##_first, long name##_pitch
#define AT(name, row, column) name[name##_first + (row) * name##_pitch + (column)]

/* packed[i] = matrix[rows[i]] */
__kernel void gather_rows(MATRIX(packed), MATRIX(matrix), __global const long *rows, long width)
{
    long column = get_global_id(0), i = get_global_id(1);
    if (column < width)
        AT(packed, i, column) = AT(matrix, rows[i], column);
}

/* matrix[rows[i]] = packed[i] */
__kernel void scatter_rows(MATRIX(packed), MATRIX(matrix), __global const long *rows, long width)
{
    long column = get_global_id(0), i = get_global_id(1);
    if (column < width)
        AT(matrix, rows[i], column) = AT(packed, i, column);
}

/* c -= l u, with one entry to a work-item. */
__kernel void update_plain(MATRIX(c), MATRIX(l), MATRIX(u), long height, long width, long depth)
{
    long column = get_global_id(0), row = get_global_id(1);
    if (column >= width || row >= height)
        return;
    double sum = 0;
    for (long k = 0; k < depth; k++)
        sum += AT(l, row, k) * AT(u, k, column);
    AT(c, row, column) -= sum;
}

/* The host defines GROUP_X, GROUP_Y, ITEM_ROWS, ITEM_VECTORS, LANES and TILE_DEPTH to suit the device. */
#define TILE_HEIGHT (GROUP_Y * ITEM_ROWS)
#define TILE_VECTORS (GROUP_X * ITEM_VECTORS)
#define PASTE(a, b) a##b
#define WITH(name, lanes) PASTE(name, lanes)
#define LOAD WITH(vload, LANES)
#define STORE WITH(vstore, LANES)
#define UNROLLED _Pragma("unroll")
typedef WITH(double, LANES) lanes;

/* The first `count` entries from there, and zeros after them. */
static inline lanes load_some(__global const double *from, long count)
{
    if (count >= LANES)
        return LOAD(0, from);
    double some[LANES];
    UNROLLED for (int n = 0; n < LANES; n++)
        some[n] = n < count ? from[n] : 0;
    return LOAD(0, some);
}

static inline void subtract_some(__global double *from, long count, lanes amount)
{
    if (count >= LANES) {
        STORE(LOAD(0, from) - amount, 0, from);
        return;
    }
    double some[LANES];
    STORE(amount, 0, some);
    UNROLLED for (int n = 0; n < LANES; n++)
        if (n < count)
            from[n] -= some[n];
}

/* c -= l u, with one tile to a work-group. The group copies slices of l and u to local memory, and each work-item keeps
 * ITEM_ROWS by ITEM_VECTORS sums in registers. Neighbouring work-items touch neighbouring addresses throughout. */
__kernel __attribute__((reqd_work_group_size(GROUP_X, GROUP_Y, 1)))
void update_tiled(MATRIX(c), MATRIX(l), MATRIX(u), long height, long width, long depth)
{
    __local double l_tile[TILE_HEIGHT][TILE_DEPTH + 1]; /* the spare entry puts rows in different banks */
    __local lanes u_tile[TILE_DEPTH][TILE_VECTORS];
    const int x = get_local_id(0), y = get_local_id(1), item = y * GROUP_X + x;
    const long top = get_group_id(1) * TILE_HEIGHT, left = get_group_id(0) * TILE_VECTORS * LANES;
    lanes sums[ITEM_ROWS][ITEM_VECTORS];
    UNROLLED for (int i = 0; i < ITEM_ROWS; i++)
        UNROLLED for (int j = 0; j < ITEM_VECTORS; j++)
            sums[i][j] = 0;

    for (long done = 0; done < depth; done += TILE_DEPTH) {
        for (uint n = item; n < TILE_HEIGHT * TILE_DEPTH / LANES; n += GROUP_X * GROUP_Y) {
            uint row = n / (TILE_DEPTH / LANES), k = n % (TILE_DEPTH / LANES) * LANES;
            long count = top + row < height ? depth - done - k : 0;
            STORE(load_some(&AT(l, top + row, done + k), count), 0, &l_tile[row][k]);
        }
        for (uint n = item; n < TILE_DEPTH * TILE_VECTORS; n += GROUP_X * GROUP_Y) {
            uint k = n / TILE_VECTORS, vector = n % TILE_VECTORS;
            long column = left + vector * LANES;
            u_tile[k][vector] = load_some(&AT(u, done + k, column), done + k < depth ? width - column : 0);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        /* PoCL would turn a loop that is the same for all work-items inside out, and keep the sums in memory. */
        for (long k = 0, end = top + y < height ? min(depth - done, (long)TILE_DEPTH) : 0; k < end; k++)
            UNROLLED for (int i = 0; i < ITEM_ROWS; i++)
                UNROLLED for (int j = 0; j < ITEM_VECTORS; j++)
                    sums[i][j] += l_tile[y + i * GROUP_Y][k] * u_tile[k][x + j * GROUP_X];
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    UNROLLED for (int i = 0; i < ITEM_ROWS; i++)
        UNROLLED for (int j = 0; j < ITEM_VECTORS; j++) {
            long row = top + y + i * GROUP_Y, column = left + (x + j * GROUP_X) * LANES;
            subtract_some(&AT(c, row, column), row < height ? width - column : 0, sums[i][j]);
        }
}
