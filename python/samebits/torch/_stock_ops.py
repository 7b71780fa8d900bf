"""The ops that keep PyTorch's kernels inside the block, by the reason why that is safe.

A name stands for every overload of an op, in place too. An op that is neither here nor among our kernels is refused.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


EXACT = _names("""
    __ilshift__ __irshift__ __lshift__ __rshift__ _aminmax _amp_foreach_non_finite_check_and_unscale _amp_update_scale
    _assert_async _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo _cummax_helper _cummin_helper _dimI
    _dimV _efficientzerotensor _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _functional_assert_async
    _fused_sdp_choice _int_mm _local_scalar_dense _make_dep_token _nested_compute_contiguous_strides_offsets
    _nested_from_padded _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned _nnz _prelu_kernel
    _prelu_kernel_backward _stack _to_sparse _to_sparse_bsc _to_sparse_bsr _to_sparse_csc _to_sparse_csr _unique
    _unique2 _use_cudnn_ctc_loss _use_miopen_ctc_loss _validate_compressed_sparse_indices adaptive_max_pool2d
    adaptive_max_pool3d all amax amin aminmax any argmax argmin bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor bucketize cat ceil channel_shuffle clamp clamp_max clamp_min complex conj_physical
    copysign count_nonzero empty empty_strided eq equal eye fake_quantize_per_channel_affine_cachemask
    fake_quantize_per_tensor_affine_cachemask fill flip floor fmax fmin frac fractional_max_pool2d fractional_max_pool3d
    frexp from_file gather gcd ge gt hardshrink hardshrink_backward hardtanh hardtanh_backward hash_tensor heaviside
    histc im2col index index_copy index_fill index_select is_set_to isin isnan isneginf isposinf kthvalue lcm le
    logical_and logical_not logical_or logical_xor lt masked_fill masked_scatter masked_select max
    max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum mode nan_to_num nanmedian narrow_copy
    native_channel_shuffle ne neg nextafter nonzero nonzero_static pixel_shuffle pixel_unshuffle record_stream
    reflection_pad1d reflection_pad2d reflection_pad3d relu repeat_interleave replication_pad1d replication_pad2d
    replication_pad3d resize roll round searchsorted set sign signbit softshrink_backward sqrt take threshold
    threshold_backward to_mkldnn tril tril_indices triu triu_indices trunc unique_consecutive unique_dim
    unique_dim_consecutive where zero
""")
"""They move, compare or count elements, or round each once."""

ONE_CODE = _names("cos erf exp log sin tanh")
"""Their CPU kernels put the tail of a row through the vector code too."""

RANDOM = _names("""
    _dirichlet_grad _fused_dropout _masked_scale _philox_key_fold_in _philox_key_split _philox_normal _philox_uniform
    _sample_dirichlet _standard_gamma _standard_gamma_grad bernoulli binomial cauchy exponential geometric log_normal
    multinomial native_dropout native_dropout_backward normal normal_functional poisson rand rand_like randint
    randint_like randn randn_like random randperm rrelu_with_noise rrelu_with_noise_functional uniform
""")
"""They follow PyTorch's generator, which hands out its numbers by place in the tensor."""

FIXED_ORDER = _names("""
    _cdist_backward _cdist_forward _ctc_loss _embedding_bag _embedding_bag_backward _embedding_bag_dense_backward
    _embedding_bag_forward_only _embedding_bag_per_sample_weights_backward _index_put_impl _pdist_forward col2im
    embedding_dense_backward embedding_renorm grid_sampler_2d grid_sampler_3d index_add max_pool2d_with_indices_backward
    nll_loss2d_backward nll_loss_backward nll_loss_forward scatter scatter_add unfold_backward
""")
"""One thread, or one fixed group of them, sums each result. Some need PyTorch's deterministic mode, which the block sets."""

FIXED_ORDER_ON_CPU = _names("""
    _ctc_loss_backward _logcumsumexp _pdist_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward bincount
    cumprod cumsum fractional_max_pool2d_backward fractional_max_pool3d_backward grid_sampler_2d_backward
    grid_sampler_3d_backward index_reduce max_pool3d_with_indices_backward max_unpool2d max_unpool3d multi_margin_loss
    multi_margin_loss_backward multilabel_margin_loss_backward multilabel_margin_loss_forward nll_loss2d_forward put
    reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward
    replication_pad2d_backward replication_pad3d_backward scatter_reduce sort topk
""")
"""On a GPU these add atomically, or choose an algorithm by the batch."""

FIXED_ORDER_ON_CUDA = _names("""
    _adaptive_avg_pool2d _adaptive_avg_pool3d _thnn_fused_gru_cell _thnn_fused_gru_cell_backward _thnn_fused_lstm_cell
    _thnn_fused_lstm_cell_backward_impl _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact1d_backward _upsample_nearest_exact2d _upsample_nearest_exact2d_backward
    _upsample_nearest_exact3d _upsample_nearest_exact3d_backward adaptive_avg_pool2d adaptive_avg_pool3d avg_pool2d
    avg_pool2d_backward avg_pool3d upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest1d_backward upsample_nearest2d upsample_nearest2d_backward upsample_nearest3d
    upsample_nearest3d_backward upsample_trilinear3d
""")
"""A GPU has a thread for each result."""

MADE_OF_OTHER_OPS = _names("""
    _assert_scalar _assert_tensor_metadata _chunk_cat _coalesce _coalesced _conj_physical _copy_from
    _copy_from_and_resize _euclidean_dist _functional_assert_scalar _functional_sym_constrain_range
    _functional_sym_constrain_range_for_size _has_same_storage_numel _is_all_true _is_any_true _lazy_clone
    _linalg_check_errors _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _nested_tensor_from_tensor_list _nested_tensor_size _nested_tensor_storage_offsets _nested_tensor_strides
    _new_zeros_with_same_feature_meta _pack_padded_sequence _pin_memory _print _reshape_copy _resize_output
    _safe_softmax _sparse_compressed_tensor_with_dims _sparse_coo_tensor_with_dims
    _sparse_coo_tensor_with_dims_and_tensors _to_copy _to_dense _trilinear _unsafe_index _unsafe_index_put
    _unsafe_masked_index _unsafe_masked_index_put_accumulate _unsafe_view adaptive_avg_pool1d affine_grid_generator
    allclose as_strided_scatter avg_pool1d bartlett_window binary_cross_entropy_with_logits blackman_window block_diag
    celu clone constant_pad_nd conv_tbc copy copy_sparse_to_sparse cummax cummin deg2rad dense_dim diag_embed
    diagonal_backward diagonal_scatter dist embedding empty_like empty_permuted fft_fftfreq fft_rfftfreq full full_like
    hamming_window hann_window index_put is_coalesced is_pinned is_same_size isinf kaiser_window lift linalg_pinv linear
    log_softmax logcumsumexp logsumexp masked_scatter_backward new_empty new_empty_strided new_full new_ones new_zeros
    ones ones_like rad2deg repeat resize_as resize_as_sparse rot90 rrelu_with_noise_backward rsub scalar_tensor
    select_backward select_scatter slice_backward slice_scatter soft_margin_loss soft_margin_loss_backward softmax
    sparse_compressed_tensor sparse_coo_tensor sparse_dim sparse_mask sparse_resize sparse_resize_and_clear split_copy
    split_with_sizes_copy stack sym_constrain_range sym_constrain_range_for_size to_padded_tensor unbind_copy
    unsafe_split unsafe_split_with_sizes zeros zeros_like
""")
"""They compute nothing themselves, and the ops that they call don't depend on the batch."""

FOR_EACH = frozenset(
    f"_foreach_{name}"
    for name in _names("""
        abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min clone copy cos cosh div erf erfc exp expm1 floor
        frac lerp lgamma log log10 log1p log2 max maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin
        sinh sqrt sub tan tanh trunc zero
    """)
)
"""On a CPU they call the op for each tensor, and on a GPU they are element-wise."""

ELEMENTWISE = _names("""
    _add_relu abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh cosh digamma div elu elu_backward
    erfc erfinv exp2 expm1 floor_divide fmod gelu gelu_backward hardsigmoid hardsigmoid_backward hardswish
    hardswish_backward hypot i0 igamma igammac ldexp leaky_relu leaky_relu_backward lerp lgamma log10 log1p log2
    logaddexp logaddexp2 logit logit_backward mish mish_backward mul mvlgamma polar polygamma pow reciprocal remainder
    rsqrt sgn sigmoid sigmoid_backward silu silu_backward sinc sinh softplus softplus_backward softshrink special_entr
    special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_ndtri special_xlog1py special_zeta sub tan
    tanh_backward xlogy
""")
"""A CPU runs them without tails."""

SHARED_AMONG_THREADS = _names("_fused_adagrad _fused_adam _fused_adamw _fused_sgd arange linspace logspace range")
"""Element-wise too, but they can't be padded. A CPU runs them on one thread."""

DECOMPOSED = _names("""
    _addmm_activation addr binary_cross_entropy binary_cross_entropy_backward glu glu_backward huber_loss
    huber_loss_backward linalg_cross log_sigmoid_backward log_sigmoid_forward mse_loss mse_loss_backward renorm
    smooth_l1_loss smooth_l1_loss_backward trace
""")
"""They run as PyTorch's own definitions of them in simpler ops."""

_EVERYWHERE = EXACT | ONE_CODE | RANDOM | FIXED_ORDER | MADE_OF_OTHER_OPS | FOR_EACH
UNCHANGED = {
    "CPU": _EVERYWHERE | FIXED_ORDER_ON_CPU | _names("_foreach_norm _foreach_powsum"),
    "CUDA": _EVERYWHERE | FIXED_ORDER_ON_CUDA | ELEMENTWISE | SHARED_AMONG_THREADS,
}
