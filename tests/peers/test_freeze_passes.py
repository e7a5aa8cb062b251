"""What `freeze` folds and fuses, and that it leaves all else right."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import convjit.torch as cj
from tests.peers.frozen import Model, agree, chain, checked, steps

C = 16


def conv(kernel=3, rank=2, **options):
    return getattr(nn, f"Conv{rank}d")(C, C, kernel, **options)


def image(*size):
    return torch.randn(2, C, *size or (6, 9))


ACTIVATIONS = [nn.ReLU(True), nn.ReLU6(), nn.LeakyReLU(-0.3), nn.ELU(), nn.GELU(), nn.SiLU(), nn.Sigmoid(), nn.Tanh()]
ACTIVATIONS += [nn.Hardswish(True), nn.Hardsigmoid(), nn.PReLU(), nn.PReLU(C)]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_a_norm_a_residual_and_an_activation_join_their_convolution(activation):
    model = Model(lambda m, x: m.act(m.norm(m.conv(x)) + x), conv=conv(1), norm=nn.BatchNorm2d(C), act=activation)
    ours, left = steps(checked(model, 3 * image()))
    assert [name.split(" + ")[:3] for name in ours] == [["conv2d", "batch_norm", "add"]]
    assert not left


def _symmetric(x):
    return torch.cat([x[..., :2].flip(-1), x, x[..., -1:].flip(-1)], -1)


PADS = {
    "zeros": lambda x: functional.pad(x, (0, 1, 2, 0)),
    "crop": lambda x: functional.pad(x, (-1, 1, 0, -2)),
    "constant": lambda x: functional.pad(x, (1, 1), value=2.5),
    "reflect": nn.ReflectionPad2d((1, 2, 0, 3)),
    "replicate": nn.ReplicationPad2d(2),
    "sphere": lambda x: functional.pad(functional.pad(x, (1, 1, 0, 0), "circular"), (0, 0, 1, 1)),
    "joined": lambda x: torch.cat([x[:, :, -1:], x, x[:, :, :2]], 2),
    "flipped": _symmetric,
    "indexed": lambda x: x[..., torch.arange(-2, x.shape[-1] + 2).clamp(0, x.shape[-1] - 1)],
    "joined zeros": lambda x: torch.cat([x.new_zeros(*x.shape[:3], 2), x], -1),
}


@pytest.mark.parametrize("pad", PADS.values(), ids=PADS)
def test_padding_of_any_spelling_joins_its_convolution(pad):
    ours, left = steps(checked(Model(lambda m, x: m.conv(pad(x)), conv=conv()), image()))
    assert (len(ours), left) == (1, [])


@pytest.mark.parametrize("name", ["zeros", "crop", "constant", "reflect"])
@pytest.mark.parametrize(
    "layer",
    [
        conv(padding=1),
        conv(padding=(1, 0)),
        nn.MaxPool2d(3, 2, 1),
        nn.AvgPool2d(3, 2, (1, 0), count_include_pad=False),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.ConvTranspose2d(C, C, 2, 2),
    ],
    ids=str,
)
def test_a_layers_own_padding_comes_after_a_pad(name, layer):
    checked(Model(lambda m, x: m.layer(PADS[name](x)), layer=layer), image())


def _gate(m, x):
    x = m.a(x)
    return x * m.fc(x.mean((2, 3))).sigmoid().view(-1, C, 1, 1).expand_as(x)


def _dense(m, x):
    first = [m.a(x), m.b(x).relu()]
    return m.c(torch.cat([*first, m.wide(torch.cat(first, 1)), x], 1))


def _shuffle(m, x):
    left, right = m.a(x).chunk(2, 1)
    return m.b(torch.cat([right, left.tanh()], 1).view(2, 2, -1, 6, 9).transpose(1, 2).reshape(x.shape))


def _mixer(m, x):
    return x + (m.scale * m.fc(m.layer_norm(m.a(x).permute(0, 2, 3, 1)))).permute(0, 3, 1, 2)


WHOLLY_OURS = {
    "gate": _gate,
    "dense": _dense,
    "shuffle": _shuffle,
    "mixer": _mixer,
    "same twice": lambda m, x: m.wide(torch.cat([y := m.a(x), y], 1)) + y,
    "along width": lambda m, x: m.b(torch.cat([m.a(x), x], -1)),
    "by hand": lambda m, x: (y := m.a(x)) * functional.relu6(y + 3) / 6 + (z := m.b(x)) * z.sigmoid(),
    "arithmetic": lambda m, x: (1 - m.a(x).clamp(-0.5, 0.25) ** 2) / (2 + torch.maximum(-x, m.b(x)).sigmoid()),
    "smooth": lambda m, x: functional.mish(x) + functional.gelu(m.a(x), approximate="tanh"),
    "scaled after": lambda m, x: (m.a(x).relu() * 2 + 1) * (m.b(x) + x) * 3,
    "broadcast": lambda m, x: m.a(x) + m.b(x.mean(-1, keepdim=True)) + m.scale[:9],
    "instance": lambda m, x: m.b(m.instance_norm(m.a(x) + 100).relu()) + m.instance_norm(x),
    "group": lambda m, x: m.group_norm(m.a(x)) + functional.group_norm(m.b(x), 1) + m.group_norm(x),
    "means": lambda m, x: (y := m.a(x)) - y.mean(1, True) - y.mean((0, 3), True) - y[:, 3:8].mean((1, 2), True),
    "upsampled": lambda m, x: m.b(functional.interpolate(m.a(x), scale_factor=(2, 3))),
    "pixel shuffle": lambda m, x: functional.pixel_shuffle(m.a(x).relu(), 2),
    "bilinear": lambda m, x: m.b(functional.interpolate(m.a(x), scale_factor=(1.7, 0.6), mode="bilinear")),
    "corners": lambda m, x: functional.interpolate(m.a(x)[:, :3], (13, 20), mode="bilinear", align_corners=True),
    "joined": lambda m, x: m.wide(
        torch.cat([x, functional.interpolate(m.a(x[..., ::2, ::2]), (6, 9), mode="bilinear")], 1)
    ),
    "linear": lambda m, x: functional.interpolate(m.a(x).flatten(2), 77, mode="linear"),
    "trilinear": lambda m, x: functional.interpolate(m.a(x)[:, None], (20, 6, 4), mode="trilinear"),
    "sums": lambda m, x: (y := m.a(x)) * y.sum(1, True) + y.sum((2, 3))[..., None, None] - y.sum(0),
    "lengths": lambda m, x: torch.addcmul(m.scale[:9], y := m.a(x), y / y.norm(2, (2, 3), True), value=2),
    "unit vectors": lambda m, x: functional.normalize(m.a(x)) + torch.linalg.vector_norm(x, dim=-1, keepdim=True),
    "norm by hand": lambda m, x: (y := x - m.a(x).mean(1, True)) * (y.pow(2).mean(1, True) + 1e-6).rsqrt(),
    "gated unit": lambda m, x: functional.glu(m.a(x), 1).abs().sqrt() + 1 / (2 + x[:, 8:].square()),
    "flattened": lambda m, x: m.fc(functional.adaptive_avg_pool2d(m.a(x), (2, 1))[:, :8].flatten(1)),
}


def _layers():
    layers = {"a": conv(1), "b": conv(1), "c": nn.Conv2d(4 * C, C, 1), "wide": nn.Conv2d(2 * C, C, 1)}
    norms = {"layer_norm": nn.LayerNorm(C), "instance_norm": nn.InstanceNorm2d(C, affine=True)}
    return {**layers, **norms, "group_norm": nn.GroupNorm(4, C), "fc": nn.Linear(C, C), "scale": torch.rand(C)}


@pytest.mark.parametrize("function", WHOLLY_OURS.values(), ids=WHOLLY_OURS)
def test_the_usual_blocks_run_as_one_plan(function):
    frozen = checked(Model(function, **_layers()), image(), tolerance=1e-4)
    assert repr(frozen).count("in one plan") == 1
    assert not steps(frozen)[1]


def _write_through_a_view(m, x):
    y = m.a(x)
    row = y[:, :, 0]
    y[:, :4] += m.b(x)[:, 4:8]
    y.relu_()
    return m.b(y) + row[:, :, None]


def _fill_a_constant(m, x):
    canvas = torch.zeros(2, C, 8, 9)
    before = m.b(canvas) + x[:, :, :1]
    canvas[:, :, 1:-1] = m.a(x)
    return m.b(canvas) + before


def _change_a_constant(m, x):
    factor = torch.ones(C, 1, 1)
    y = m.a(x) * factor
    factor.mul_(3)
    return y + x * factor


def _mask_weights(m, x):
    m.a.weight.data *= m.scale[:, None, None, None] > 0.5
    return m.a(x)


def _reuse_a_buffer(m, x):
    y = x * m.scale.fill_(1)[0]
    return y, x * m.scale.fill_(2)[0]


def _fill_a_view_of_a_constant(m, x):
    flat = torch.zeros(x.numel())
    flat.view_as(x).add_(m.a(x))
    return flat


@torch.library.custom_op("freeze_tests::read_in_order", mutates_args=())
def _read_in_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided([x.numel()], [1]).clone()


_read_in_order.register_fake(lambda x: x.new_empty(x.numel()))

PARTLY_OURS = {
    "reuse a buffer": _reuse_a_buffer,
    "fill a view of a constant": _fill_a_view_of_a_constant,
    "compare in place": lambda m, x: m.a(x.clone().gt_(0)) + x.relu().logical_not_().sum(),
    "new form in place": lambda m, x: (m.a(x).transpose_(2, 3), m.a(x).as_strided_((3, 4), (9, 2)), m.a(x).resize_(7)),
    "custom operator": lambda m, x: (_read_in_order(m.a(x).contiguous()), _read_in_order(x.mT.contiguous())),
    "seen as another type": lambda m, x: (
        torch.view_as_complex(m.a(x)[..., :2].contiguous()),
        x.mT.contiguous().view(torch.int16),
    ),
    "negated lazily": lambda m, x: m.a(torch.fft.fft(x).conj().imag),
    "gated integers": lambda m, x: (whole := x.long()) * whole.sigmoid(),
    "write through a view": _write_through_a_view,
    "fill a constant": _fill_a_constant,
    "change a constant": _change_a_constant,
    "mask weights": _mask_weights,
    "write to the input": lambda m, x: m.a(x.relu_()) + x,
    "out": lambda m, x: torch.add(m.a(x), x, out=m.b(x)).unsqueeze_(0),
    "view": lambda m, x: m.a(x).softmax(1).view(2, -1),
    "strided": lambda m, x: m.a(x).as_strided((3, 4), (9, 2), 5),
    "computed weights": lambda m, x: functional.conv2d(m.a(x), m.b(x)[:, :, :3, :3]),
    "attention": lambda m, x: m.fc(functional.scaled_dot_product_attention(*[m.a(x).flatten(2).mT] * 3)),
    "bicubic": lambda m, x: m.b(functional.interpolate(m.a(x), scale_factor=1.5, mode="bicubic")) * 2,
    "shuffled sum": lambda m, x: functional.pixel_shuffle(m.a(x) + x, 2),
    "types": lambda m, x: m.a(x).double() + (m.b(x) > 0) + m.scale[:9],
    "indices": lambda m, x: functional.max_pool2d(m.a(x), 2, return_indices=True),
    "channel pad": lambda m, x: m.a(functional.pad(x[:, :12], (0, 0, 0, 0, 2, 2))),
    "empty": lambda m, x: torch.cat([m.a(x)[:, :0], m.b(x)], 1).sum(0) + m.a(x[:0]).sum(0),
    "constant result": lambda m, x: (m.scale * 2, x, None, 3, {"twice": [y := m.a(x), y[0]]}),
}


@pytest.mark.parametrize("function", PARTLY_OURS.values(), ids=PARTLY_OURS)
def test_what_we_lack_is_left_to_pytorch(function):
    checked(Model(function, **_layers()), image())


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_each_rank_under_weight_norm_and_spectral_norm(rank):
    def layer(name, *arguments, **options):
        return getattr(nn, f"{name}{rank}d")(*arguments, **options)

    model = chain(
        parametrizations.weight_norm(conv(2, rank, padding="same", padding_mode="circular")),
        layer("MaxPool", 2, ceil_mode=True),
        parametrizations.spectral_norm(layer("ConvTranspose", C, 2 * C, 3, 2, 1, output_padding=1, groups=2)),
        layer("BatchNorm", 2 * C),
        nn.PReLU(2 * C),
        layer("AdaptiveAvgPool", 1),
    )
    ours, left = steps(checked(model, image(*[5] * rank)))
    assert (len(ours), left) == (4, [])


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (y := m.a(x), y.clone(), x.clone().view(2, -1)),
        lambda m, x: (y := m.a(x), *(functional.interpolate(each, scale_factor=1) for each in (x, y))),
        lambda m, x: (torch.cat([y := m.a(x), x]), y[:1]),
        lambda m, x: (torch.ones(x.numel()).view_as(x), *torch.broadcast_tensors(torch.ones(x.shape), x.clone())),
    ],
    ids=["clones", "same size", "joined", "constants"],
)
def test_results_share_no_more_memory_than_the_models_do(function):
    model, x = Model(function, a=conv(1)), image()
    frozen = checked(model, x)
    tensors = x, *frozen(x), *frozen(x)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == len(tensors)


def test_our_own_layers_are_fused_too():
    model = chain(
        cj.Conv2d(C, C, 3, 2, "same", padding_mode="symmetric", activation="prelu"),
        cj.Conv2d(C, C, 1),
        nn.BatchNorm2d(C),
    )
    assert steps(checked(model, image())) == (["conv2d + prelu", "conv2d + batch_norm"], [])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.03)], ids=str)
def test_other_types(dtype, tolerance):
    model = chain(conv(1), nn.BatchNorm2d(C), nn.SiLU(), nn.GroupNorm(4, C), nn.ReLU()).to(dtype)
    assert not steps(checked(model, image().to(dtype), tolerance=tolerance))[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_sums_of_whole_numbers_are_exact(dtype):
    model = Model(lambda _, x: (x.sum(1).long(), x.sum(0).long(), x.norm(dim=1).ge(1), x.view(7, 7, 7, 7).sum((0, 3))))
    assert "sum" not in steps(checked(model, torch.ones(49, 49, dtype=dtype).tril(), tolerance=0))[1]


def test_a_padding_is_rounded_before_it_is_widened():
    checked(Model(lambda _, x: functional.pad(x, (1, 1), value=0.1).double()), image().half(), tolerance=0)


def test_values_that_are_not_finite_go_where_pytorch_takes_them():
    model, x = chain(conv(1), nn.BatchNorm2d(C), nn.ReLU(), nn.MaxPool2d(2), nn.InstanceNorm2d(C)), image()
    frozen = checked(model, x)
    x[0, 1, 2, 3] = torch.nan
    assert agree(frozen, model, x)[1].isfinite().all()


def test_random_numbers_are_drawn_at_each_call_as_the_model_draws_them():
    model, x = Model(lambda m, x: torch.randn_like(x) * m.a(x) + torch.rand(9), a=conv(1)), image()
    frozen, results = cj.freeze(model, x), []
    for run in frozen, model:
        torch.manual_seed(1)
        results.append([run(x), run(x)])
    torch.testing.assert_close(*results)
