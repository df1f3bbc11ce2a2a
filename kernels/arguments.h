// What Python and the kernels must agree on: sizes, weight formats, and one argument struct per op.
// Python reads this file to pack launches (hipfire_cli/kernel_files.py), so keep to one plain declaration a
// line.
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
  ROW(IQ3_XXS, 18) ROW(Q2_K, 10) ROW(Q2_0, 42) ROW(IQ2_S, 22) ROW(IQ2_XS, 17) ROW(IQ2_XXS, 16) \
  ROW(IQ1_M, 29) ROW(IQ1_S, 19) ROW(MXFP4, 39)
// clang-format on
// These are only looked up, never multiplied by.
#define TABLE_FORMATS(ROW) ROW(F8_E4M3, 43)
// Nearly every file keeps its small dense matrices in these. The GPU's matrix kernels are built a second time
// for them alone: with fewer registers, and no far jump to a format's loop, a short launch is a tenth
// quicker.
#define SLIM_FORMATS(ROW) ROW(Q8_0, 8) ROW(F32, 0)
// The plain decode products are built a third time, for the types of a Q4_K_M file.
#define Q4KM_FORMATS(ROW) ROW(Q6_K, 14) ROW(Q4_K, 12)

constexpr int WAVE = 32;
constexpr int GROUP = 32;  // inputs per matrix step; every matrix is padded to a multiple
constexpr int TILE = 16;   // outputs per matrix step
// The most rows in a decode pass. Every limit on drafts follows from it.
constexpr int DECODE_ROWS = 16;
// The GPU's decode products are built for this many rows too, which takes fewer registers and gives the same
// bits.
constexpr int NARROW_ROWS = 8;
constexpr int TAP_SLOTS = 32;     // positions whose taps a sequence keeps
constexpr int BUNDLE_GROUPS = 4;  // no product over 256-weight blocks starts or ends inside a run of these

constexpr int MAX_SEGMENTS = 5;
constexpr int MAX_SLICES = 16;  // waves that share one decode dot product
constexpr int MAX_SPLITS = 33;  // blocks that share a decode row's tokens
constexpr int MAX_STREAMS = 8;
constexpr int MAX_RANK = 1024;
constexpr int MAX_EXPERTS = 1024;
constexpr int MAX_SLOTS = 32;     // experts per row, the shared one included
constexpr int MAX_TAPS = 8;       // of a convolution
constexpr int PARTIAL_EXTRA = 4;  // floats after each of attention's partial sums
constexpr int MAX_HEAD_SIZE = 512;
constexpr int HEAD_PART = 256;  // the most dimensions of a head that one GPU block sums
constexpr int MAX_NEXT_NORMS = 3;
constexpr int MAX_PENALTY_WINDOW = 1024;
constexpr int MAX_DRAFT_TAPS = 16;
// Divides an unnormalised residual of up to a million, to keep it inside half precision.
constexpr int HEADROOM = 16;
// Divides a feed-forward's gated product, of up to 4 million. More would cost small products their digits.
constexpr int GATED_HEADROOM = 64;
constexpr int DRAFT_CANDIDATES = 8;
constexpr int CHAIN_CANDIDATES = 128;  // DRAFT_CANDIDATES for each of DECODE_ROWS

// GPU launch shapes.
constexpr int PLAIN_THREADS = 256;
constexpr int PREFILL_THREADS = 128;
constexpr int PREFILL_OUTPUTS = 128;
constexpr int PREFILL_ROWS = 64;
constexpr int TALL_ROWS = 96;
constexpr int JOIN_THREADS = 320;
constexpr int MIXER_PARTS = 8;    // blocks that share one of the mixer's dot products in prefill
constexpr int ROUTER_PARTS = 4;   // and one of the router's
constexpr int LINEAR_SLICES = 8;  // waves in a block of these decode kernels
constexpr int EXPERT_SLICES = 8;
constexpr int LONG_SLICES = 12;
constexpr int ATTENTION_THREADS = 128;
constexpr int TILED_THREADS = 256;     // of dense attention in prefill; a wave takes TILE queries
constexpr int SLAB_HALVES = 8192;      // of keys or of values, that dense attention stages at a time
constexpr int ATTENTION_CHUNK = 64;    // tokens per softmax step, on the CPU too
constexpr int DELTANET_THREADS = 512;  // at most
constexpr int COLUMN_LANES = 8;        // share a column of the DeltaNet state
constexpr int SCAN_COLUMNS = 64;       // of it, that a block has in prefill
constexpr int CONVOLVING_WAVES = 6;    // that make its inputs meanwhile
constexpr int DELTANET_SEQUENCES = 2;  // that run side by side in decode; more would not fit a GPU at once
constexpr int FETCH_CELLS = 4;         // that a thread has on their way over the bus
constexpr int COUNT_SPACING = 64;      // words, so that two counts lie in different cache lines
constexpr int SELECT_THREADS = 512;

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

// An op's rows: `fixed` in decode. One prefill plan serves every length, so there it is `per_token` *
// *tokens.
struct RowCount {
  const int* tokens;  // null in decode
  int per_token;
  int fixed;
};

// One sequence's rows in a pass, which are neighbours, and where that sequence keeps its memory.
struct Span {
  i64 state;   // the address of what later tokens overwrite
  i64 cache;   // and of what grows by position
  i64 taps;    // [taps, TAP_SLOTS, residual width]
  i64 source;  // the tapped rows that a drafter's network reads
  int rows;
  int first_row;   // within the pass
  int position;    // of the first row
  int replay;      // rows accepted since the stored DeltaNet state
  int capacity;    // of the cache, in positions
  int source_row;  // row i reads row (source_row + i) & source_mask of `source`
  int source_mask;
  int source_rows;  // from one tap in `source` to the next
  float repeat;
  float presence;
  float frequency;
  int penalty_window;  // 0 is off
  int history_start;   // in Select's `history`
  int history_end;     // for the first row; row i sees i more
};

// It lives in device memory, so that one recorded plan serves any sequences at any positions.
struct RowTable {
  const Span* spans;  // one for each row in decode, and one for all rows in prefill
  RowCount rows;
};

// Values by position: this pass's from `rows`, earlier ones from a ring buffer in the sequence's state.
struct Ring {
  RowTable table;
  const float* rows;
  const half* half_rows;  // or null. In a GPU's prefill, they may stand in for `rows`
  i64 offset;             // in the state
  int stride;             // of `rows`
  int width;
  int slots;  // a power of two
};

// values[row, s] += inject[row, s] * an op's output. With `next_norm`, a GPU decode pass also writes what the
// mixer reads.
struct Residual {
  float* values;        // [rows, streams, width]
  const float* inject;  // [rows, streams], or null for `gain`
  const float* next_norm;
  half* weighted;  // scratch, as `values`
  float* squares;  // scratch [rows, streams, width / TILE]
  int streams;
  int width;
  RowCount rows;
  int replaces;  // the values count as zeros
  float gain;
};

// A GPU prefill's pass over the residual streams: it adds to them, and norms them if they have a `next_norm`.
struct Join {
  Residual into;
  const half* additions;  // [rows, slots, width], over HEADROOM
  const float* shares;    // [rows, slots], or null for ones
  const half* earlier;    // [rows, width], or null: the addition of a join that was deferred
  float* earlier_inject;  // [rows, streams]
  int slots;
  int count;     // of the slots that are added
  int deferred;  // it leaves the values as they are, and its `inject` in `earlier_inject`
  float eps;
};

// Not an op: the host calls it.
struct TableRead {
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

// Keeps the residual for a drafter: the latest rows in each sequence's taps, and all of them in `chunk`.
struct Tap {
  RowTable table;
  const float* residual;
  float* chunk;  // or null
  int index;
  int width;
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

// Makes rows of `source` the entries of a list: rows of a Q4_0 matrix, and their numbers in `tokens`.
struct Requantize {
  Matrix source;
  u8* target;
  int* tokens;
  const int* changes;  // [count, 2]: an entry, and its row of `source`
  const int* count;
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
  RowCount rows;
  float scale;
};

struct Norm {
  const float* x;
  const float* weight;
  half* y;
  float* floats;  // the result unrounded, or null. It may be `x`
  int width;
  RowCount rows;
  float eps;
};

// residual = (residual + rms(addition) * norm) * scale, and then its `nexts` norms.
struct AddNormed {
  float* addition;
  const float* second;  // or null. If not, the addition is first made the sum of its norm and this one's
  const float* inner_norm[2];
  const float* norm;
  float* residual;
  const float* next_norm[MAX_NEXT_NORMS];
  half* next[MAX_NEXT_NORMS];
  int nexts;
  int width;
  RowCount rows;
  float scale;
  float addition_eps;
  float eps;
};

// y = gelu(gates * HEADROOM) * inputs / HEADROOM.
struct LayerInput {
  const float* gates;
  const float* inputs;
  half* y;
  int stride;  // of `inputs`
  int width;
  RowCount rows;
};

struct LimitLogits {
  float* logits;
  const u8* suppressed;  // a flag for each token, or null
  int vocabulary;
  RowCount rows;
  float cap;        // 0 is none
  float steepness;  // 2 / cap
};

// Several taps of a row side by side, each as the mean of its streams.
struct JoinTaps {
  RowTable table;     // whose sources are [taps, source_rows, streams, width]
  const float* norm;  // [count, width], or null to divide by HEADROOM
  half* y;            // [rows, count, width]
  int taps[MAX_DRAFT_TAPS];
  int count;
  int normed_together;  // taps that share an RMS: 1, or `count`
  int streams;
  int width;
  float eps;
};

// y[row] += or = the sum over t of (base[t] + dynamic[row, t, channel / group]) * x[row - t].
struct BlockConvolution {
  const half* x;  // with y
  half* y;
  const float* addition;  // or, in their place, this with `residual`
  float* residual;
  const float* base;  // [taps, width]
  const float* dynamic;
  int stride;  // of `dynamic`
  int taps;
  int group;
  int width;
  int rows;
};

struct HeadInput {
  RowTable table;          // whose sources are [any, streams, width]
  const float* embedding;  // [rows, width]
  const float* hidden;     // if not null, HEADROOM times these rows stand in for the sources
  const float* embedding_norm;
  const float* hidden_norm;
  half* y;          // [rows, streams, 2 * width]
  float* residual;  // gets the hidden state, or null
  int residual_normed;
  int width;
  int streams;
  float eps;
};

// In GPU decode, a norm that no launch has applied: the op before has written Residual's `weighted` and
// `squares`.
struct FoldedNorm {
  const half* weighted;  // null if there is none
  const float* squares;
  int width;
  float eps;
};

struct Linear {
  Segments weights;
  const half* x;
  FoldedNorm norm;
  float* y;      // only scratch if there is a residual to add into
  half* halves;  // or null. In a GPU's prefill, they take the place of y and of the residual
  Residual into;
  RowCount rows;
  float scale;  // of the product
};

struct Rescore {
  Matrix weights;
  const half* x;
  const int* entries;  // [rows, count / run]: each stands for `run` neighbours, and is their first over `run`
  const int* tokens;   // each entry's row of `weights`
  int* ids;            // those rows
  float* logits;
  int count;
  int run;
  int rows;
};

struct Swiglu {
  Matrix gate;
  Matrix up;
  const half* x;
  FoldedNorm norm;
  half* y;     // over GATED_HEADROOM
  int stride;  // of y
  int gelu;    // the gate is GELU, and not SiLU
  RowCount rows;
};

struct Mixer {
  Segments down;  // `rank` outputs, then one per stream if the mixer injects
  Matrix up;
  Residual residual;  // with `next_norm`
  half* x;
  float* inject;    // [rows, streams], or null
  float* partials;  // decode: [rows, down.outputs, 4 or 8], zero between launches. Prefill: MIXER_PARTS rows
                    // of halves for each
  half* low_rank;   // scratch [rows, up.inputs]
  u32* counts;      // decode: two of its own, COUNT_SPACING apart, which are zero between launches
  int rank;
  int down_tiles;
  float eps;
};

// One matrix of a layer's experts, in host memory and in its places on the card.
struct ExpertPart {
  const u8* host;
  u8* slots;    // the first; each further one lies `slot_bytes` on
  u8* landing;  // room for every expert, which the layers share
  i64 expert_bytes;
  int cells;  // of 16 bytes, to copy for an expert
};

struct ExpertCache {
  ExpertPart part[3];  // gate, up, down
  int* table;
  i64* tally;  // of decode: experts chosen, and misses
  const int* choices;
  const int* counts;  // null in decode
  const u8* landed;   // null in decode: a flag for each expert that the host is sending to the landing
  i64* shifts;        // as in Experts
  int* moves;         // scratch: a count, then an expert and its slot for each
  i64 slot_bytes;
  int experts;
  int slots;
  int pairs;
  int rows_in_place;  // the most for which an expert with no slot is read in host memory
};

struct Experts {
  Segments router;  // a logit per expert, then the shared expert's gate
  Matrix gate[2];   // routed, and shared, which may be empty
  Matrix up[2];
  Matrix down[2];
  const half* x;
  const half* router_x;
  const float* scales;  // of each expert's share, or null
  const i64* shifts;    // [experts, 3], or null: from an expert's gate, up and down to a nearer copy of each
  Residual into;
  float* logits;  // scratch [rows, ROUTER_PARTS, experts + 1]. In decode the parts come last, and are zero
                  // between launches
  u8* slot_maps;  // decode scratch [rows, used + 1, DECODE_ROWS]
  int* choices;   // scratch [rows, used + 1]
  float* shares;  // scratch [rows, used + 1]
  half* hidden;   // scratch [rows, used + 1, hidden_stride], over GATED_HEADROOM
  int* members;   // prefill scratch [experts + 1, rows]
  int* counts;    // prefill scratch [experts + 1]
  int* blocks;    // prefill scratch: a count, then an expert and its first member for each block of rows
  half* results;  // prefill scratch [rows, used + 1, width], over HEADROOM
  int router_tiles;
  int experts;
  int used;
  int hidden_stride;
  int gelu;     // as in Swiglu
  float scale;  // of the products of `down`
  RowCount rows;
};

struct DeltaNet {
  Ring inputs;  // each row: beta, alpha, q, k, v, and past `width` the gate
  const float* conv;
  const float* decay_rate;
  const float* decay_bias;
  const float* norm;
  i64 state;         // the offset of [value_heads, size, size], in the back end's own order
  i64 state_scales;  // and of [value_heads, size], if the state is 8-bit
  float* attended;   // prefill scratch [rows, value_heads, size]
  half* y;
  int size;
  int key_heads;
  int value_heads;
  int taps;
  int eight_bit;
  int silu_gate;  // 0: a sigmoid
  float eps;
};

struct Attention {
  RowTable table;
  const float* projected;  // each row: queries (each followed by its gate), keys, values, indexer inputs
  const float* bias;       // for those, or null
  const float* query_norm;
  const float* key_norm;
  const float* angles;        // for each row's position: [rope_dims / 2, cos and sin]
  const float* block_angles;  // for block - 1 positions before it
  half* queries;              // [rows, heads, size]
  float* partials;            // scratch [rows, heads, splits, size + PARTIAL_EXTRA]
  half* y;
  Ring index_inputs;  // raw indexer keys
  const float* index_query_norm;
  const float* index_key_norm;
  half* index_queries;  // [rows, index_heads, index_size]
  float* scores;        // scratch [scored_rows, most_blocks], for those from `first_scored` on
  int* selected;        // scratch [rows, budget]
  i64 keys;             // [kv_heads, capacity, size], at this offset times the capacity in the cache
  i64 values;
  int block_keys;  // [capacity / block, index_size]
  int slots;       // if not 0, the keys and values are ring buffers of this capacity, at offsets in the state
  int eight_bit_keys;  // then their scales follow them, as [kv_heads, capacity, size / GROUP]
  int eight_bit_values;
  int stored_heads;     // kv_heads, or 0 if `projected` has only queries
  int values_are_keys;  // before their norm
  int normed_values;
  int unstored;  // 1 if a row's own position is not in the cache
  int stride;    // of `projected`
  int angle_stride;
  int size;
  int heads;
  int kv_heads;
  int gated;
  int rope_dims;
  int rope_adjacent;  // 1 pairs dimension 2i with 2i + 1; 0 pairs i with i + rope_dims / 2
  int window;         // a row sees this many positions up to its own; 0 is all
  int sees_ahead;     // and the later rows of its span too
  int most_blocks;
  int scored_rows;
  int first_scored;
  int splits;       // 1 in prefill
  int sharers;      // the blocks that share a dense pass's splits, or the scoring of a row
  int index_heads;  // 0 is dense attention
  int index_size;
  int block;
  int budget;         // in blocks
  float query_scale;  // besides the division by the root of `size`
  float eps;
};

struct Ple {
  Ring normed;             // the convolution's input, [rows, streams * width]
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

// What the host and a chain of draft steps tell each other, in host memory.
struct Chain {
  i64 keys[DECODE_ROWS];  // of each step's noise
  float inverse_temperature;
  float top_p;
  float min_p;
  int top_k;
  float repeat;
  float presence;
  float frequency;
  int window;  // of the penalties; 0 is off
  int known;   // tokens of `history` before the drafts
  int history[MAX_PENALTY_WINDOW + DECODE_ROWS];
  int ids[CHAIN_CANDIDATES];  // of each step in turn
  float logits[CHAIN_CANDIDATES];
};

struct ChainStep {
  Chain* chain;
  const int* entries;  // the candidates, as in Rescore
  const int* tokens;
  const float* logits;
  const u8* embeddings;  // a row for each entry
  u8* next_row;          // null in the last step
  int row_bytes;
  int step;
};

struct Select {
  const Span* spans;  // for each row, or null for no penalties
  const int* history;
  float* logits;
  const float* bias;    // added to them first, or null
  const u32* masks;     // [rows, a bit for each token], or null: those without theirs are ruled out
  const int* labels;    // [rows, vocabulary]: what each logit stands for, or null for its own index
  int* slice_ids;       // scratch [rows, slices, count]
  float* slice_logits;  // scratch [rows, slices, count]
  int* ids;             // [rows, count], in id order
  float* values;
  int vocabulary;
  int slices;
  int count;
  int rows;
};

// A picture's patches. As rows they go in squares of `merge` by `merge`, row by row, and so inside each.
struct PatchGrid {
  int height;
  int width;
  int merge;
};

struct Patches {
  const u8* pixels;  // [height * side, width * side, 3]
  float* y;          // [patches, 3, side, side]: byte * scale + shift
  PatchGrid grid;
  int side;
  float scale[3];
  float shift[3];
};

// Adds each patch's place to its row.
struct Places {
  float* x;
  const float* table;  // [side, side, width], stretched over the grid; or `by_axis`, [x and y, side, width]
  PatchGrid grid;
  int side;
  int by_axis;
  int width;
};

// x += addition + addition_bias, and then its norm. Any pointer but `x` may be null.
struct LayerNorm {
  float* x;
  const float* addition;
  const float* addition_bias;
  const float* weight;
  const float* bias;
  half* y;  // [rows, stride], or null
  RowCount rows;
  int in_place;  // the norm replaces x
  int stride;
  int width;
  int centred;  // 0 is an RMS norm
  float eps;
};

constexpr int TANH_GELU = 1;
constexpr int EXACT_GELU = 2;

// y = function(x + bias, held between `low` and `high`) * factors * scale.
struct Activate {
  float* x;
  const half* half_x;    // [rows, stride], or null. It stands in for x
  const float* bias;     // or null
  const float* factors;  // [rows, width], or null
  half* y;               // [rows, stride]. If null, the result replaces x
  RowCount rows;
  int stride;
  int width;
  int function;  // 0 is none
  float low;
  float high;
  float scale;
};

// y = (gain * the sum of `count` neighbouring rows - offset) * scale.
struct SumRows {
  const float* x;
  const float* offset;  // with `scale`, or null
  const float* scale;
  float* y;
  int count;
  int width;
  int rows;  // of y
  float gain;
};

constexpr int MAX_PATCH_HEAD = 72;
constexpr int PADDED_PATCH_HEAD = 80;
constexpr int PATCH_CHUNK = 64;     // keys that a GPU's block stages at a time
constexpr int PATCH_QUERIES = 256;  // that it has

// Attention in which every patch sees all the others. Each back end has its own order for the scratch.
struct PatchAttention {
  const float* projected[3];  // queries, keys and values: [patches, stride]
  const float* bias[3];       // or null
  const float* norm[2];       // or null. If not, each head is normed, and the values' without a weight
  const float* angles;        // or null: [coordinate, size / 4, cos and sin]
  half* queries;              // scratch [patches, heads, 3 * GROUP]
  half* keys;                 // scratch [patches in whole chunks, heads, keys and values, PADDED_PATCH_HEAD]
  half* y;                    // [patches, y_stride]
  PatchGrid grid;
  int stride;
  int y_stride;
  int heads;
  int size;
  int turns_halves;  // 1: the first half by x, the second by y. 0: the whole head, by y and x in turn
  float scale;       // of the scores
  float eps;
};

// Puts pictures' rows in place of their tokens' embeddings.
struct PictureRows {
  const i64* sources;  // for each row: the address of its `width` floats, or 0
  float* target;       // [rows, copies, width]
  int copies;
  int width;
  RowCount rows;
};

// Up to GROUP neighbouring rows of one text, in a pass that holds many. A text's groups are neighbours too.
struct TextGroup {
  int text_row;  // where its text starts
  int length;    // of its text. After the pass's last group, this is 0
  int position;  // of its own first row, in its text
  int second;    // the position at which the second text of a pair starts
};

struct TextTable {
  const TextGroup* groups;
  int most;
};

// x += the rows for each token's position, and for its side of a pair.
struct TextPlaces {
  TextTable table;
  float* x;
  const float* positions;
  const float* sides;  // [2, width]
  int width;
};

constexpr int MAX_TEXT_HEAD = 128;

// Attention within each text, with no cache.
struct TextAttention {
  TextTable table;
  const float* projected;  // [rows, stride]: queries, keys and values
  const float* bias;       // or null
  const float* norm[2];    // of the queries' and the keys' heads, or null
  const float* angles;     // [position, angle_stride]: cosines and sines
  half* split;             // a GPU's scratch: [groups, heads + 2 * kv_heads, GROUP * size]
  half* y;                 // [rows, heads * size]
  int stride;
  int angle_stride;
  int heads;
  int kv_heads;
  int size;
  int rope_pairs;
  int rope_adjacent;
  int causal;
  float scale;  // of the scores
  float eps;
};

constexpr int MEAN_POOLING = 1;
constexpr int FIRST_POOLING = 2;
constexpr int LAST_POOLING = 3;

// One row for each text, which is stored under the number of its first group.
struct TextPooling {
  TextTable table;
  const half* x;
  float* y;
  int width;
  int kind;
};
