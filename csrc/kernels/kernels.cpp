// Compiled once for each instruction set, into the namespace that FERRULE_ISA names.
//
// Kernels use no template or inline function of the standard library: the linker would keep one
// set's copy of it for all the sets.
#include "attention.h"
#include "compress.h"
#include "compressed_attention.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "linear_attention.h"
#include "pack.h"
#include "peaks.h"
#include "quantize.h"
#include "rowwise.h"
#include "sample.h"
#include "short_conv.h"
#include "sparse_attention.h"
#include "streams.h"

namespace ferrule::FERRULE_ISA {

extern const Kernels kKernels;
constinit const Kernels kKernels = {
    .embed = {embed, nullptr},
    .angles = {angles, nullptr},
    .norm = {norm, nullptr},
    .sum_squares = {sum_squares, nullptr},
    .multiply = {multiply_rows, nullptr},
    .select = {select, nullptr},
    .pool_rows = {pool_rows, nullptr},
    .add = {add, nullptr},
    .store_hidden = {store_hidden, nullptr},
    .load_hidden = {load_hidden, nullptr},
    .load_image = {load_image, nullptr},
    .clamp = {clamp_rows, nullptr},
    .linear = {linear, linear_needs},
    .head_linear = {head_linear, head_linear_needs},
    .route = {route, route_needs},
    .experts = {experts, experts_needs},
    .combine = {combine, nullptr},
    .attention = {attention, attention_needs},
    .short_conv = {short_conv, short_conv_needs},
    .linear_attention = {linear_attention, linear_attention_needs},
    .indexer = {indexer, indexer_needs},
    .sparse_attention = {sparse_attention<ChosenKeys>, sparse_attention_needs<ChosenKeys>},
    .compress = {compress, compress_needs},
    .store_entry = {store_entry, nullptr},
    .compressed_attention = {compressed_attention, sparse_attention_needs<WindowAndEntries>},
    .stream_weights = {stream_weights, nullptr},
    .mix_streams = {mix_streams, nullptr},
    .sample = {sample, sample_needs},
    .move = {move, nullptr},
    .peaks = {peaks::read, peaks::multiply_floats, peaks::multiply_integers},
    .quantize = quantize,
    .lay_panel = packing::lay_panel,
    .survey_bf12 = packing::survey_bf12,
    .encode_bf12 = packing::encode_bf12,
};

}  // namespace ferrule::FERRULE_ISA
