// What Python and the kernels must agree on: sizes, weight formats, and one argument struct per op.
// Python reads this file to pack launches (backends/abi.py), so keep to one plain declaration a line.
#pragma once

typedef _Float16 half;
typedef unsigned char u8;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// Name and GGUF type id. Each has a header in formats/.
// clang-format off
#define FORMATS(ROW) \
  ROW(F32, 0) ROW(F16, 1) ROW(BF16, 30) ROW(Q8_0, 8) ROW(Q6_K, 14) ROW(Q5_K, 13) ROW(Q5_1, 7) ROW(Q5_0, 6) \
  ROW(Q4_K, 12) ROW(Q4_1, 3) ROW(Q4_0, 2) ROW(IQ4_NL, 20) ROW(IQ4_XS, 23) ROW(Q3_K, 11) ROW(IQ3_S, 21) \
  ROW(IQ3_XXS, 18) ROW(Q2_K, 10) ROW(Q2_0, 42) ROW(IQ2_S, 22)
// clang-format on
// These are only looked up, never multiplied by.
#define TABLE_FORMATS(ROW) ROW(F8_E4M3, 43)
// Nearly every file keeps its small dense matrices in these. The GPU's matrix kernels are built a second time
// for them alone: with fewer registers, and no far jump to a format's loop, a short launch is a tenth
// quicker.
#define SLIM_FORMATS(ROW) ROW(Q8_0, 8) ROW(F32, 0)

constexpr int WAVE = 32;
constexpr int GROUP = 32;  // inputs per matrix step; every matrix is padded to a multiple
constexpr int TILE = 16;   // outputs per matrix step
constexpr int DECODE_ROWS = 8;
constexpr int BUNDLE_GROUPS = 4;  // no product over 256-weight blocks starts or ends inside a run of these

constexpr int MAX_SEGMENTS = 5;
constexpr int MAX_SLICES = 16;  // waves that share one decode dot product
constexpr int MAX_STREAMS = 8;
constexpr int MAX_RANK = 1024;
constexpr int MAX_EXPERTS = 1024;
constexpr int MAX_SLOTS = 32;  // experts per row, the shared one included
constexpr int MAX_HEAD_SIZE = 256;
constexpr int MAX_PENALTY_WINDOW = 1024;

// GPU launch shapes.
constexpr int PLAIN_THREADS = 256;
constexpr int PREFILL_THREADS = 128;
constexpr int PREFILL_OUTPUTS = 128;
constexpr int PREFILL_ROWS = 64;
constexpr int EXPERT_ROW_BLOCKS = 4;  // that share the rows of one expert
constexpr int MIXER_PREFILL_ROWS = 32;
constexpr int MIXER_PARTS = 8;    // blocks that share one of the mixer's dot products in prefill
constexpr int ROUTER_PARTS = 5;   // and one of the router's
constexpr int LINEAR_SLICES = 8;  // waves in a block of these decode kernels
constexpr int EXPERT_SLICES = 8;
constexpr int ATTENTION_THREADS = 128;
constexpr int TILED_QUERIES = 64;      // in a prefill block; half as many of the largest heads
constexpr int ATTENTION_CHUNK = 64;    // tokens per softmax step, on the CPU too
constexpr int DELTANET_THREADS = 512;  // at most
constexpr int COLUMN_LANES = 8;        // share a column of the DeltaNet state
constexpr int DELTANET_CHUNK = 32;
constexpr int CHAIN_THREADS = 128;
constexpr int CHAIN_COLUMNS = 32;
constexpr int SCAN_THREADS = 128;
constexpr int SCAN_ROWS = 8;
constexpr int SELECT_THREADS = 512;
constexpr int INDEX_BLOCKS = 256;  // that share the scoring of a row

struct Matrix {
  const u8* data;
  i64 expert_bytes;
  int format;
  int outputs;
  int inputs;
  int row_bytes;
};

// Matrices that share an input. Their outputs lie side by side.
struct Segments {
  Matrix part[MAX_SEGMENTS];
  int count;
  int outputs;
};

// Where a pass stands. It lives in device memory, so that one recorded plan serves every position.
struct Cursor {
  int position;    // of row 0
  int replay;      // rows accepted since the DeltaNet checkpoint
  int source_row;  // the hidden state that the head's row 0 reads
};

// Values by absolute position: this pass's from `rows`, earlier ones from `ring`, zero before position 0.
struct History {
  const Cursor* cursor;
  const float* rows;
  float* ring;
  int stride;  // of `rows`
  int width;
  int slots;  // a power of two
  int row_count;
};

// values[row, s] += inject[row, s] * an op's output. With `next_norm`, a GPU decode pass also writes what the
// mixer reads.
struct Residual {
  float* values;        // [rows, streams, width]
  const float* inject;  // [rows, streams], or null for ones
  const float* next_norm;
  half* weighted;  // scratch, as `values`
  float* squares;  // scratch [rows, streams, width / TILE]
  int streams;
  int width;
  int rows;
};

// Not an op: the host calls it.
struct RowRead {
  const i64* rows;
  u8* target;  // [count, row_bytes]
  i64 start;   // of the table in the file
  int file;
  int row_bytes;
  int count;
};

struct Copy {
  const u8* source;
  u8* target;
  int cells;  // of 16 bytes
};

// File-order rows to the GPU's tile order.
struct Repack {
  const u8* source;
  u8* target;
  int format;
  int outputs;
  int inputs;
  int row_bytes;
};

struct Requantize {
  Matrix source;
  u8* target;  // Q4_0
};

struct Expand {
  const u8* source;  // [rows, parts, part_bytes], as in the file
  float* floats;     // [rows, stride], or null
  half* halves;      // [rows, stride], or null
  int format;
  int part_bytes;
  int part_width;
  int parts;
  int copies;
  int stride;
  int rows;
  float scale;
};

struct Norm {
  const float* x;
  const float* weight;
  half* y;
  float* floats;  // the result unrounded, or null. It may be `x`
  int width;
  int rows;
  float eps;
};

struct HeadInput {
  const Cursor* cursor;
  const float* embedding;  // [rows, width]
  const float* hidden;     // [any, streams, width]
  const float* embedding_norm;
  const float* hidden_norm;
  half* y;  // [rows, streams, 2 * width]
  int width;
  int streams;
  int rows;
  float eps;
};

struct Linear {
  Segments weights;
  const half* x;
  float* y;  // only scratch if there is a residual to add into
  Residual into;
  int rows;
};

struct Rescore {
  Matrix weights;
  const half* x;  // one row
  const int* ids;
  float* logits;
  int count;
};

struct Swiglu {
  Matrix gate;
  Matrix up;
  const half* x;
  half* y;
  int stride;  // of y
  int rows;
};

struct Mixer {
  Segments down;  // `rank` outputs, then one per stream if the mixer injects
  Matrix up;
  Residual residual;  // with `next_norm`
  half* x;
  float* inject;       // [rows, streams], or null
  float* partials;     // scratch [rows, down.outputs, 4 or 8], or MIXER_PARTS rows for each
  float* inverse_rms;  // decode scratch [rows, streams]
  half* low_rank;      // scratch [rows, up.inputs]
  int rank;
  float eps;
};

struct Experts {
  Segments router;  // a logit per expert, then the shared expert's gate
  Matrix gate[2];   // routed, shared
  Matrix up[2];
  Matrix down[2];
  const half* x;
  Residual into;
  float* logits;  // scratch [rows, ROUTER_PARTS, experts + 1], to be summed
  u64* takers;    // decode scratch [rows, used + 1]
  int* choices;   // scratch [rows, used + 1]
  float* shares;  // scratch [rows, used + 1]
  half* hidden;   // scratch [rows, used + 1, hidden_stride]
  int* members;   // prefill scratch [experts + 1, rows]
  int* counts;    // prefill scratch [experts + 1]
  half* results;  // prefill scratch [rows, used + 1, width], over HEADROOM
  int experts;
  int used;
  int hidden_stride;
  int rows;
};

struct DeltaNet {
  History inputs;  // each row: beta, alpha, q, k, v, and past `width` the gate
  const float* conv;
  const float* decay_rate;
  const float* decay_bias;
  const float* norm;
  u8* state;            // the checkpoint, in the back end's own order
  float* state_scales;  // [value_heads, size] if the state is 8-bit, or null
  float* prepared;      // prefill scratch [value_heads, rows + 2 * DELTANET_CHUNK, 3 * size + 4]
  float* attended;      // prefill scratch [rows, value_heads, size]
  half* y;
  int size;
  int key_heads;
  int value_heads;
  int taps;
  int commits;    // 1: the checkpoint moves past these rows
  int silu_gate;  // 0: a sigmoid
  float eps;
};

struct Attention {
  const Cursor* cursor;
  const float* projected;  // each row: queries (each followed by its gate), keys, values, indexer inputs
  const float* query_norm;
  const float* key_norm;
  const float* angles;  // [position - (block - 1) onwards, rope_dims / 2, cos and sin]
  half* queries;        // [rows, heads, size]
  half* keys;           // [kv_heads, context, size]
  half* values;
  float* partials;  // scratch [rows, heads, splits, size + 2]
  half* y;
  History index_inputs;  // raw indexer keys
  const float* index_query_norm;
  const float* index_key_norm;
  half* index_queries;  // [rows, index_heads, index_size]
  half* block_keys;     // [context / block, index_size]
  float* scores;        // scratch [rows, context / block]
  int* selected;        // scratch [rows, budget]
  int stride;           // of `projected`
  int size;
  int heads;
  int kv_heads;
  int gated;
  int rope_dims;
  int rope_adjacent;  // 1 pairs dimension 2i with 2i + 1; 0 pairs i with i + rope_dims / 2
  int context;
  int splits;
  int tiled;        // 1 in prefill: dense rows have their own kernel, and there is one split
  int index_heads;  // 0 is dense attention
  int index_size;
  int block;
  int budget;  // in blocks
  int rows;
  float eps;
};

struct Ple {
  History normed;          // the convolution's input, [rows, streams * width]
  float* normed_rows;      // the same rows, to write
  const float* projected;  // each row: a key per stream, then the value
  const float* key_norm;
  const float* query_norm;
  const float* conv_norm;
  const float* conv;
  float* residual;
  int width;
  int streams;
  int taps;
  int dilation;
  float eps;
};

struct Penalty {
  float repeat;
  float presence;
  float frequency;
  int window;  // 0 is off
  int known;   // tokens that row 0 sees; row i sees i more
  int tokens[MAX_PENALTY_WINDOW + DECODE_ROWS];
};

struct Select {
  const Penalty* penalty;  // or null
  float* logits;
  int* slice_ids;       // scratch [rows, slices, count]
  float* slice_logits;  // scratch [rows, slices, count]
  int* ids;             // [rows, count], in id order
  float* values;
  int vocabulary;
  int slices;
  int count;
  int rows;
};
