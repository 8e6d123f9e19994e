// Gated DeltaNet, built for each size of key head, KEY_DIM. Short spans take `delta_recurrent` alone. Longer ones take
// `delta_prepare` and then `delta_scan`.
//
// module delta_net_32 for sm_75 sm_80 sm_90: KEY_DIM=32
// module delta_net_64 for sm_75 sm_80 sm_90: KEY_DIM=64
// module delta_net_128 for sm_75 sm_80 sm_90: KEY_DIM=128
#include "delta_chunked.cuh"
#include "delta_recurrent.cuh"
