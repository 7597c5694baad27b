"""What hybrids have in place of attention in most layers. Their state has a fixed size."""

from ferrule.graph import build
from ferrule.graph.expression import Expression, exp
from ferrule.graph.nodes import Tensor
from ferrule.layers.activations import sigmoid, silu, softplus
from ferrule.layers.attention import WIDEST_HEAD
from ferrule.layers.basic import biased, linear, linear_parts, plain_rms_norm, projections, rms_norm
from ferrule.layers.convolution import CAUSAL, MOST_TAPS
from ferrule.layers.derived import constant
from ferrule.layers.feed_forward import swiglu
from ferrule.layers.settings import ModelSettings
from ferrule.layers.weights import Weights


def _filtered(weights: Weights, name: str, x: Tensor, taps: int) -> Tensor:
    """Each channel convolved over its last tokens: [1, channels]."""
    kernel = constant(weights.values(f"{name}.weight", x.size, taps).T.ravel())
    return biased(weights, name, build.filter_channels(build.view(x, 1, x.size), kernel, CAUSAL.window(taps)), x.size)


def short_convolution(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    """Gated before and after."""
    width, taps = settings.width, settings.count("shortconv.l_cache", most=MOST_TAPS)
    before, after, signal = linear_parts(weights, "shortconv.in_proj", x, [width] * 3)
    filtered = _filtered(weights, "shortconv.conv", build.elementwise(Expression.__mul__, before, signal), taps)
    y = build.elementwise(Expression.__mul__, filtered, build.view(after, 1, width))
    return linear(weights, "shortconv.out_proj", build.view(y, width), width)


def recurrent_heads(settings: ModelSettings) -> tuple[int, int, int]:
    """The key heads, the heads, and the values of all of those."""
    key_heads, heads = settings.count("ssm.group_count", most=512), settings.count("ssm.time_step_rank", most=512)
    values = settings.count("ssm.inner_size")
    if heads % key_heads or values % heads:
        raise settings.refuse(f"{heads} recurrent heads cannot share {key_heads} key heads and {values} values evenly")
    return key_heads, heads, values


def gated_delta_net(settings: ModelSettings, weights: Weights, x: Tensor) -> Tensor:
    key_heads, heads, values = recurrent_heads(settings)
    key_width = settings.count("ssm.state_size", most=WIDEST_HEAD)
    keys = key_heads * key_width
    joined, gate = projections(weights, x, "attn_qkv_gate", {"attn_qkv": 2 * keys + values, "attn_gate": values})
    rate, step = projections(weights, x, "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
    joined = build.elementwise(
        silu, _filtered(weights, "ssm_conv1d", joined, settings.count("ssm.conv_kernel", most=MOST_TAPS))
    )

    def of_length(start: int, length: float) -> Tensor:
        part = build.view(build.part(joined, start, keys), key_heads, key_width)
        return plain_rms_norm(part, 1e-6 / key_width, length * key_width**-0.5)

    q, k = of_length(0, key_width**-0.5), of_length(keys, 1)
    v = build.view(build.part(joined, 2 * keys, values), heads, values // heads)
    bias, speed = weights.vector("ssm_dt.bias", heads), weights.vector("ssm_a", heads)
    decay = build.elementwise(lambda step, bias, speed: exp(softplus(step + bias) * speed), step, bias, speed)
    y = rms_norm(
        weights, "ssm_norm", build.delta_rule(q, k, v, decay, build.elementwise(sigmoid, rate)), settings.epsilon
    )
    return linear(weights, "ssm_out", build.elementwise(swiglu, gate, build.view(y, values)), settings.width)
