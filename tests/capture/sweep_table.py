"""Common operators, each as a function of a float32 matrix of which one dimension comes from a mask.

The other dimension is 6. Eager may reject some of the sizes; the sweep then expects an exception too.
"""

import functools

import torch
import torch.nn.functional as F

OPERATORS = {}


def add(**functions):
    assert not functions.keys() & OPERATORS.keys()
    OPERATORS.update(functions)


def ramp(*shape):
    """Fixed values of any shape, late sizes included."""
    steps = [torch.arange(size).reshape(size, *[1] * (len(shape) - 1 - i)) for i, size in enumerate(shape)]
    return sum(step * (0.7 + 1.3 * i) for i, step in enumerate(steps)).add(1).sin()


def labels(x):
    return (x.detach().abs() * 7).long() % 3


def channels(x):
    """[rows, 2, columns]: a late batch, or a late length."""
    return torch.stack([x, x.cos()], 1)


def image(x):
    """[1, 2, rows, columns]: a late height, or a late width."""
    return torch.stack([x, x.cos()])[None]


def images(x):
    """[rows, 2, 3, columns]: a late batch, or a late width."""
    return channels(x)[:, :, None] * ramp(3, 1)


def square(x):
    """Positive definite, and as wide as x is long."""
    return x @ x.T / 6 + torch.eye(x.shape[0])


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def add_each(names, module, call, suffix=""):
    add(**{name + suffix: functools.partial(call, getattr(module, name)) for name in names.split()})


UNARY = """
    abs ceil cos erf exp expm1 floor frac nan_to_num neg relu round sigmoid sign tanh argwhere atleast_3d
    clone diag diag_embed diagonal fliplr nonzero ones_like ravel rot90 t trace tril triu
"""
ACTIVATIONS = "elu gelu glu hardswish leaky_relu logsigmoid mish normalize silu softplus"
BINARY = "add atan2 div eq fmod hypot isclose logaddexp lt maximum mul remainder"
REDUCTIONS = "all any argmax argmin count_nonzero max mean median min nansum norm prod std sum var"
ALONG_A_DIMENSION = """
    amax amin aminmax argsort cummax cummin cumprod cumsum diff log_softmax logcumsumexp logsumexp nanmean
    softmax sort std_mean var_mean
"""
add_each(UNARY, torch, lambda f, x: f(x))
add_each(ACTIVATIONS, F, lambda f, x: f(x))
add_each(BINARY, torch, lambda f, x: f(x, x.cos() + 2))
add_each(REDUCTIONS, torch, lambda f, x: f(x))
add_each(REDUCTIONS, torch, lambda f, x: f(x, dim=0), "_dim")
add_each(ALONG_A_DIMENSION, torch, lambda f, x: (f(x, dim=0), f(x, dim=1)))

add(
    clamp=lambda x: x.clamp(-0.5, 0.5),
    where=lambda x: torch.where(x > 0, x, x[:1]),
    lerp=lambda x: torch.lerp(x, x.sin(), 0.3),
    pow=lambda x: x.abs() ** 1.5,
    masked_fill=lambda x: x.masked_fill(x > 0, 2),
    prelu=lambda x: F.prelu(x, ramp(1)),
    to=lambda x: x.to(torch.float64),
    dropout=lambda x: F.dropout(x, 0.5).shape[0] + F.dropout(x, 0.5, training=False),
    rand_like=lambda x: torch.rand_like(x) < 2,
    randperm=lambda x: torch.randperm(x.shape[0]).sort().values,
    multinomial=lambda x: torch.multinomial(x.abs() + 1, 2, replacement=True) >= 0,
    # Ordering and counting
    topk=lambda x: x.topk(2, dim=0),
    topk_at_most=lambda x: x.topk(min(2, x.shape[1])),
    kthvalue=lambda x: x.kthvalue(1, dim=0),
    mode=lambda x: labels(x).mode(0).values,
    quantile=lambda x: x.quantile(0.3, dim=0),
    unique=lambda x: labels(x).unique(return_inverse=True, return_counts=True),
    unique_dim=lambda x: labels(x).unique(dim=0),
    unique_last_dim=lambda x: (labels(x).unique(dim=-1), labels(x).unique_consecutive(dim=-1)),
    unique_consecutive=lambda x: labels(x).flatten().unique_consecutive(return_counts=True),
    bincount=lambda x: labels(x).flatten().bincount(),
    histc=lambda x: x.detach().histc(4, -2, 2),
    bucketize=lambda x: torch.bucketize(x, torch.tensor([-1.0, 0, 1])),
    searchsorted=lambda x: torch.searchsorted(x.flatten().sort().values, ramp(3)),
    isin=lambda x: (torch.isin(labels(x), torch.tensor([0, 2])), torch.isin(torch.arange(4), labels(x))),
    one_hot=lambda x: F.one_hot(labels(x), 3),
    one_hot_inferred=lambda x: F.one_hot(labels(x)),
    # Shapes
    len=lambda x: x * len(x) + int(x.shape[1]) + max(x.shape[0], 2) + x.numel(),
    reshape=lambda x: (x.reshape(-1, 3), x.T.reshape(2, -1)),
    reshape_rest=lambda x: x.reshape(x.shape[0], -1),
    view=lambda x: x.view(-1, 2, 3),
    view_as=lambda x: x.flatten().view_as(x),
    flatten=lambda x: x.T.flatten(),
    unflatten=lambda x: x.flatten().unflatten(0, (-1, 2)),
    squeeze=lambda x: x.squeeze(),
    squeeze_dim=lambda x: x[:, None].squeeze(1),
    permute=lambda x: images(x).permute(3, 0, 2, 1).contiguous(),
    movedim=lambda x: channels(x).movedim(0, 2),
    channels_last=lambda x: images(x).contiguous(memory_format=torch.channels_last) + 1,
    expand=lambda x: x[None].expand(3, -1, -1),
    expand_late=lambda x: x[:1].expand(4, x.shape[1]) * 2,
    broadcast_tensors=lambda x: torch.broadcast_tensors(x, x[:1, :1]),
    repeat=lambda x: x.repeat(2, 3),
    tile=lambda x: x.tile(2),
    repeat_interleave=lambda x: (x.repeat_interleave(2, 0), x.repeat_interleave(3)),
    repeat_interleave_counts=lambda x: x.repeat_interleave(labels(x.sum(1)), 0),
    cat=lambda x: (torch.cat([x, x]), torch.cat([x, x.sin()], 1)),
    cat_vectors=lambda x: torch.cat([x.sum(0), x.sum(1), ramp(2)]),
    stack=lambda x: torch.stack([x, x], -1),
    hstack=lambda x: (torch.hstack([x, x]), torch.vstack([x, x]), torch.dstack([x, x])),
    column_stack=lambda x: torch.column_stack([x, x.sum(1)]),
    block_diag=lambda x: torch.block_diag(x, x),
    split=lambda x: x.split([x.shape[0] // 2, x.shape[0] - x.shape[0] // 2]),
    chunk=lambda x: torch.stack([x, x.sin()], -1).chunk(2, -1),
    tensor_split=lambda x: (x.tensor_split(2), x.tensor_split([1, 3], 1)),
    unbind=lambda x: channels(x).unbind(1),
    flip=lambda x: x.flip(0, 1),
    roll=lambda x: (x.roll(1, 0), x.roll(-2, 1), x.roll(3)),
    unfold=lambda x: x.unfold(0, 2, 1),
    meshgrid=lambda x: torch.meshgrid(x.sum(0), x.sum(1), indexing="ij"),
    cartesian_prod=lambda x: torch.cartesian_prod(x.sum(0), x.sum(1)),
    pad_sequence=lambda x: torch.nn.utils.rnn.pad_sequence([x, x[1:], ramp(2, x.shape[1])], True),
    pad=lambda x: F.pad(x, (1, 2, 0, 1), value=3.0),
    pad_negative=lambda x: F.pad(x, (-1, 0, 1, -2)),
    pad_reflect=lambda x: F.pad(channels(x), (1, 2), mode="reflect"),
    pad_replicate=lambda x: F.pad(image(x), (1, 2, 2, 1), mode="replicate"),
    pad_circular=lambda x: F.pad(channels(x), (1, 1), mode="circular"),
    # Indexing
    select=lambda x: (x[0], x[:, -1]),
    slice=lambda x: (x[1:], x[:-1], x[:3, -2:], x[::2, 1:5:3], x[5:2]),
    slice_by_size=lambda x: (x[x.shape[1] - 3 :], x[:, : x.shape[0] - 2]),
    narrow=lambda x: x.narrow(0, 1, 2),
    index=lambda x: x[torch.tensor([0, -1])],
    index_pair=lambda x: x[torch.arange(x.shape[0]), labels(x.sum(1))],
    index_mask=lambda x: x[x > 0],
    index_select=lambda x: x.index_select(1, torch.tensor([0, 0])),
    gather=lambda x: x.gather(0, x.argsort(0)),
    take=lambda x: x.take(torch.tensor([0, 5])),
    take_along_dim=lambda x: x.take_along_dim(x.argsort(1), 1),
    masked_select=lambda x: x.masked_select(x > 0),
    masked_scatter=lambda x: x.masked_scatter(x > 0, x.cos()),
    assign_slice=lambda x: written(x, slice(1, None), x[:-1]),
    assign_prefix=lambda x: written(torch.zeros(8, 8), (slice(x.shape[0]), slice(x.shape[1])), x),
    assign_row=lambda x: written(x, 0, x.sum(0)),
    assign_scalar=lambda x: written(x, x > 0, 1.0),
    assign_mask=lambda x: written(x, x > 0, x[x > 0] * 2),
    assign_rows=lambda x: written(torch.zeros(8, x.shape[1]), torch.arange(x.shape[0]), x),
    scatter=lambda x: torch.zeros_like(x).scatter(0, x.argsort(0), x),
    scatter_add=lambda x: x.new_zeros(3, x.shape[1]).scatter_add(0, labels(x), x),
    scatter_reduce=lambda x: x.new_zeros(3, x.shape[1]).scatter_reduce(0, labels(x), x, "amax"),
    scatter_mean=lambda x: x.new_zeros(3, x.shape[1]).scatter_reduce(0, labels(x), x, "mean"),
    index_add=lambda x: x.new_zeros(3, x.shape[1]).index_add(0, labels(x.sum(1)), x),
    index_copy=lambda x: x.new_zeros(8, x.shape[1]).index_copy(0, torch.arange(x.shape[0]), x),
    index_fill=lambda x: ramp(3, 2).index_fill(0, labels(x).flatten(), 5),
    index_put=lambda x: ramp(3).index_put((labels(x),), x, accumulate=True),
    fill_diagonal=lambda x: square(x).fill_diagonal_(0),
    embedding=lambda x: F.embedding(labels(x), ramp(3, 4) * x.sum()),
    embedding_bag=lambda x: F.embedding_bag(labels(x).flatten(), ramp(3, 4), torch.tensor([0]), mode="sum"),
    # Factories
    arange=lambda x: (torch.arange(1, x.shape[0] + 1), torch.arange(x.shape[1] - 1, -1, -1)),
    trapezoid=lambda x: torch.trapezoid(x, x[:, 0], dim=0) + torch.trapezoid(x, dx=0.5, dim=0),
    linspace=lambda x: torch.linspace(0, 1, x.shape[0]),
    eye=lambda x: torch.eye(*x.shape),
    full=lambda x: torch.full(x.shape, 2.0),
    tensor_of_sizes=lambda x: torch.tensor([x.shape[0], x.shape[1]]),
    triu_indices=lambda x: torch.triu_indices(x.shape[0], x.shape[0], 1),
    # Products
    matmul=lambda x: (x @ x.T, x.T @ x),
    matmul_batched=lambda x: (channels(x) @ channels(x).mT, channels(x) @ x.T),
    mv=lambda x: x @ x.sum(0),
    dot=lambda x: x.flatten() @ x.flatten(),
    outer=lambda x: torch.outer(x.sum(0), x.sum(1)),
    addmm=lambda x: torch.addmm(x.sum(1), x, x.T),
    baddbmm=lambda x: torch.baddbmm(ramp(2, 2), channels(x), channels(x).mT),
    linear=lambda x: F.linear(channels(x), ramp(3, x.shape[1]), ramp(3)),
    bilinear=lambda x: F.bilinear(x, x, ramp(2, x.shape[1], x.shape[1])),
    einsum=lambda x: (torch.einsum("ij,kj->ik", x, x), torch.einsum("bcd,bd->bc", channels(x), x)),
    tensordot=lambda x: torch.tensordot(x, x, dims=([0], [0])),
    kron=lambda x: torch.kron(x, ramp(2, 2)),
    cross=lambda x: torch.linalg.cross(x.reshape(-1, 3), x.reshape(-1, 3).cos()),
    cdist=lambda x: (torch.cdist(x, x.cos()), torch.cdist(x, x.cos(), p=1)),
    pdist=lambda x: F.pdist(x.detach()),  # eager's backward crashes on an empty input
    cosine_similarity=lambda x: F.cosine_similarity(x, x.cos()),
    pairwise_distance=lambda x: F.pairwise_distance(x, x.cos()),
    vector_norm=lambda x: (torch.linalg.vector_norm(x, 1, dim=0), torch.linalg.norm(x, dim=1)),
    cov=lambda x: torch.cov(x),
    inverse=lambda x: torch.linalg.inv(square(x)),
    solve=lambda x: torch.linalg.solve(square(x), x),
    cholesky=lambda x: torch.linalg.cholesky(square(x)),
    det=lambda x: torch.linalg.det(square(x)),
    svdvals=lambda x: torch.linalg.svdvals(x),
    # Layers
    conv1d=lambda x: F.conv1d(channels(x), ramp(3, 2, 3), ramp(3), padding=1),
    conv1d_same=lambda x: F.conv1d(channels(x), ramp(2, 1, 3), padding="same", groups=2),
    conv2d=lambda x: F.conv2d(image(x), ramp(3, 2, 2, 2), stride=2),
    conv2d_batch=lambda x: F.conv2d(images(x), ramp(3, 2, 3, 3), padding=1),
    conv3d=lambda x: F.conv3d(images(x)[:, None], ramp(2, 1, 1, 2, 1)),
    conv_transpose1d=lambda x: F.conv_transpose1d(channels(x), ramp(2, 3, 4), stride=2, padding=1),
    conv_transpose2d=lambda x: F.conv_transpose2d(images(x), ramp(2, 3, 2, 2), stride=2),
    max_pool1d=lambda x: F.max_pool1d(channels(x), 2),
    max_pool2d=lambda x: F.max_pool2d(images(x), 2, ceil_mode=True),
    avg_pool1d=lambda x: F.avg_pool1d(channels(x), 3, 2, 1),
    avg_pool2d=lambda x: F.avg_pool2d(image(x), 2),
    adaptive_avg_pool1d=lambda x: F.adaptive_avg_pool1d(channels(x), 3),
    adaptive_avg_pool2d=lambda x: (F.adaptive_avg_pool2d(images(x), 1), F.adaptive_avg_pool2d(images(x), 2)),
    adaptive_max_pool1d=lambda x: F.adaptive_max_pool1d(channels(x), 2),
    interpolate_nearest=lambda x: F.interpolate(images(x), scale_factor=2),
    interpolate_linear=lambda x: F.interpolate(channels(x), size=5, mode="linear"),
    interpolate_bilinear=lambda x: F.interpolate(image(x), size=(3, 5), mode="bilinear", align_corners=True),
    interpolate_bicubic=lambda x: F.interpolate(images(x), scale_factor=1.5, mode="bicubic"),
    interpolate_area=lambda x: F.interpolate(images(x), size=(2, 2), mode="area"),
    interpolate_to_late=lambda x: F.interpolate(ramp(1, 2, 3, 4), size=x.shape, mode="bilinear"),
    grid_sample=lambda x: F.grid_sample(ramp(1, 2, 4, 4), image(x).movedim(1, 3).tanh(), align_corners=False),
    pixel_shuffle=lambda x: F.pixel_shuffle(images(x).repeat(1, 2, 1, 1), 2),
    im2col=lambda x: F.unfold(images(x), 2),
    layer_norm=lambda x: F.layer_norm(x, x.shape[1:]),
    rms_norm=lambda x: F.rms_norm(x, x.shape[1:], eps=1e-5),
    batch_norm=lambda x: F.batch_norm(channels(x), None, None, ramp(2), ramp(2), training=True),
    batch_norm_eval=lambda x: F.batch_norm(channels(x), ramp(2), ramp(2) + 2),
    instance_norm=lambda x: F.instance_norm(channels(x)),
    group_norm=lambda x: F.group_norm(images(x), 2, ramp(2), ramp(2)),
    attention=lambda x: F.scaled_dot_product_attention(image(x), image(x), image(x).sin()),
    attention_causal=lambda x: F.scaled_dot_product_attention(*[images(x)] * 3, is_causal=True),
    # Losses
    mse_loss=lambda x: F.mse_loss(x, x.cos()),
    l1_loss=lambda x: F.l1_loss(x, x.cos(), reduction="sum"),
    smooth_l1_loss=lambda x: F.smooth_l1_loss(x, x.cos()),
    huber_loss=lambda x: F.huber_loss(x, x.detach().cos()),
    cross_entropy=lambda x: F.cross_entropy(x, labels(x.sum(1))),
    cross_entropy_smoothed=lambda x: F.cross_entropy(
        x, labels(x.sum(1)), ignore_index=1, label_smoothing=0.1
    ),
    cross_entropy_soft=lambda x: F.cross_entropy(x, x.cos().softmax(1)),
    cross_entropy_spatial=lambda x: F.cross_entropy(channels(x), labels(x) % 2),
    nll_loss=lambda x: F.nll_loss(x, labels(x.sum(1)), reduction="none"),
    binary_cross_entropy=lambda x: F.binary_cross_entropy(x.sigmoid(), (x > 1).float()),
    binary_cross_entropy_with_logits=lambda x: F.binary_cross_entropy_with_logits(x, (x > 1).float()),
    kl_div=lambda x: F.kl_div(x, x.detach().sigmoid(), reduction="batchmean"),
    margin_ranking_loss=lambda x: F.margin_ranking_loss(x, x.cos(), x.detach().sign()),
    triplet_margin_loss=lambda x: F.triplet_margin_loss(x, x.cos(), x.sin()),
    cosine_embedding_loss=lambda x: F.cosine_embedding_loss(x, x.cos(), x.detach().sum(1).sign()),
    # Signals
    rfft=lambda x: torch.fft.rfft(x),
    irfft=lambda x: torch.fft.irfft(torch.complex(x, x.cos())),
    fft=lambda x: torch.fft.fft(x, n=4, norm="ortho").abs(),
    fft2=lambda x: torch.fft.ifft2(torch.fft.fft2(x)).real,
    fftshift=lambda x: torch.fft.fftshift(x),
    stft=lambda x: torch.stft(x, 4, 1, window=ramp(4), return_complex=True).abs(),
)

# By operator and masked dimension. The rank of the result depends on the data.
REFUSED = {("squeeze", 0), ("squeeze", 1), ("cov", 0)}
# Eager raises IndexError for a position beyond the late size. The captured graph raises RuntimeError.
RAISES_RUNTIME_ERROR = {
    *((name, 0) for name in ("select", "narrow", "assign_row")),
    *((name, 1) for name in ("select", "trapezoid", "cross_entropy", "cross_entropy_smoothed", "nll_loss")),
}
