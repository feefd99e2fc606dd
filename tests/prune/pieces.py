"""Topologies. A piece takes a kit and its input's flags, and gives a module and its output's.

Each works on 4x4 maps, and starts with a plain layer where it needs channels of a certain kind,
so that any piece can follow any other.
"""

import torch
from torch import nn
from torch.nn import functional

from tests.prune.kit import Net, flags

PIECES = {}
A, B, C = flags(8, 1, 6), flags(6, 0, 4), flags(4, 2)


def piece(function):
    PIECES[function.__name__] = function
    return function


@piece
def residual(k, c):
    return Net(lambda s, x: (x + s.b(s.a(x))).relu(), a=k.block(c, B), b=k.conv(B, c)), c


@piece
def self_concat(k, c):
    return Net(lambda s, x: torch.cat([x, x], 1)), torch.cat([c, c])


@piece
def nested_concat(k, c):
    def forward(s, x):
        return torch.cat([s.a(x), torch.cat([x, s.b(x)], dim=-3)], dim=1)

    return Net(forward, a=k.block(c, A), b=k.conv(c, C, 1)), torch.cat([A, c, C])


@piece
def chunk_with_one_weak_half(k, c):
    left, right = flags(6, 0, 2, 5), flags(6)

    def forward(s, x):
        y = s.a(x)
        u, v = y.split([k.n(left), k.n(right)], 1) if k.narrow else y.chunk(2, 1)
        return s.u(u) + s.v(v)

    return Net(
        forward, a=k.block(c, torch.cat([left, right])), u=k.conv(left, A), v=k.conv(right, A)
    ), A


@piece
def unequal_split(k, c):
    small, large = flags(4, 3), flags(12, 0, 5, 6)

    def forward(s, x):
        u, v = s.a(x).split([k.n(small), k.n(large)], 1)
        return torch.cat([v, s.u(u)], 1)

    parts = {"a": k.block(c, torch.cat([small, large])), "u": k.conv(small, C)}
    return Net(forward, **parts), torch.cat([large, C])


@piece
def channel_slices(k, c):
    def forward(s, x):
        y = s.a(x)
        return torch.cat([y[:, -k.n(C) :], y.narrow(1, 0, k.n(A)).tanh()], 1)

    return Net(forward, a=k.block(c, torch.cat([A, C]))), torch.cat([C, A])


@piece
def multiplied_halves(k, c):
    def forward(s, x):
        u, v = s.a(x).chunk(2, 1)
        return functional.glu(s.b(u * v.sigmoid()), 1)

    return Net(forward, a=k.conv(c, B.repeat(2)), b=k.conv(B, A.repeat(2))), A


@piece
def grouped(k, c):
    """Each group has its dead channels in other places."""
    inputs, outputs = flags(12, 0, 6, 11), flags(9, 2, 3, 7)
    layers = k.block(c, inputs), k.block(inputs, outputs, groups=3), k.conv(outputs, A, 1)
    return nn.Sequential(*layers), A


@piece
def grouped_transposed(k, c):
    inputs, outputs = flags(8, 0, 6), flags(6, 1, 5)
    up = k.conv(inputs, outputs, groups=2, transposed=True)
    return nn.Sequential(k.block(c, inputs), up, nn.Tanh(), k.conv(outputs, A, 1)), A


@piece
def depthwise_with_multiplier(k, c):
    return nn.Sequential(k.block(c, B), k.depthwise(B, 2)), B.repeat_interleave(2)


@piece
def single_channel(k, c):
    return nn.Sequential(k.conv(c, flags(1)), nn.Tanh(), k.conv(flags(1), A)), A


@piece
def shuffled_twice(k, c):
    both = flags(8, 1, 3, 5, 7)  # dead wherever either shuffle ties them

    def shuffle(x):
        return x.view(x.shape[0], 2, -1, 4, 4).transpose(1, 2).contiguous().view(x.shape)

    order = shuffle(shuffle(torch.arange(8).view(1, 8, 1, 1).expand(1, 8, 4, 4).contiguous()))
    order = order[0, :, 0, 0]
    survivors = (both.cumsum(0) - 1)[order][both[order]]

    def forward(s, x):
        return s.a(x)[:, survivors] if k.narrow else shuffle(shuffle(s.a(x)))

    return Net(forward, a=k.block(c, both)), both[order]


@piece
def native_shuffle(k, c):
    return nn.Sequential(k.block(c, C.repeat(2)), nn.ChannelShuffle(2)), C.repeat_interleave(2)


@piece
def excitation_by_conv(k, c):
    def forward(s, x):
        return x * s.b(s.a(x.mean((2, 3), keepdim=True)).relu()).sigmoid()

    return Net(forward, a=k.conv(c, C, 1), b=k.conv(C, c, 1)), c


@piece
def excitation_by_linear(k, c):
    def forward(s, x):
        gate = s.b(s.a(functional.adaptive_avg_pool2d(x, 1).view(-1, k.n(c))).tanh())
        return x * gate.view(x.shape[0], k.n(c), 1, 1).expand_as(x)

    return Net(forward, a=k.linear(c, C), b=k.linear(C, c)), c


@piece
def spatial_gate(k, c):
    return Net(lambda s, x: x * s.gate(x).sigmoid(), gate=k.conv(c, flags(1))), c


@piece
def bare_tensors_on_a_cube(k, c):
    """Channels, height and width are all 4, so only its use tells which axis a tensor has."""

    def forward(s, x):
        y = s.prelu(s.a(x)) * s.scale + s.by_column
        return (y - s.mean.view(1, -1, 1, 1)) / s.variance[:, None, None].sqrt()

    parts = {
        "a": k.conv(c, C),
        "prelu": k.fill(nn.PReLU(k.n(C)), weight=k.tensor(C)),
        "scale": k.parameter(C, 1, 1),
        "by_column": k.parameter(4),
        "mean": k.tensor(C),
        "variance": k.tensor(C, positive=True),
    }
    return Net(forward, **parts), C


@piece
def group_norm_before_groups(k, c):
    alive = flags(24, *(2 * pair + pair % 3 % 2 for pair in range(12)))
    norm = k.affine(nn.GroupNorm(4, k.n(alive)), alive)
    last = k.conv(alive, flags(6), groups=3)
    return nn.Sequential(k.conv(c, alive), norm, last, k.conv(flags(6), A, 1)), A


@piece
def instance_norm(k, c):
    by_groups = k.affine(nn.GroupNorm(k.n(A), k.n(A)), A)
    norm = k.affine(nn.InstanceNorm2d(k.n(A), affine=True), A)
    return nn.Sequential(k.conv(c, A, bias=False), by_groups, nn.Tanh(), norm), A


@piece
def layer_norm_by_hand(k, c):
    def forward(s, x):
        y = s.a(x)
        y = y - y.mean(1, keepdim=True)
        return y * (y.square().mean(1, keepdim=True) + 0.1).rsqrt() * s.scale

    return Net(forward, a=k.conv(c, A), scale=k.parameter(A, 1, 1)), A


@piece
def u_net(k, c):
    def forward(s, x):
        return torch.cat([s.up(s.down(functional.max_pool2d(x, 2))), x], 1)

    inner, outer = flags(6, 1), flags(6, 2, 3)  # a square weight, cut differently on each axis
    up = k.conv(inner, outer, 2, stride=2, padding=0, transposed=True)
    return Net(forward, down=k.block(c, inner), up=up), torch.cat([outer, c])


@piece
def pixel_shuffle(k, c):
    layers = k.conv(c, C.repeat_interleave(4)), nn.PixelShuffle(2), k.conv(C, B)
    return nn.Sequential(*layers, nn.PixelUnshuffle(2)), B.repeat_interleave(4)


@piece
def padded_shortcut(k, c):
    before, after = flags(3, 0, 2), flags(3, 1)
    wide = torch.cat([before, c, after])

    def forward(s, x):
        return s.a(x) + functional.pad(x, (0, 0, 0, 0, k.n(before), k.n(after)))

    return Net(forward, a=k.block(c, wide)), wide


@piece
def called_twice(k, c):
    return Net(lambda s, x: s.a(s.a(x).tanh()), a=k.conv(c, c)), c


@piece
def shared_weight(k, c):
    first, second = k.conv(c, A), k.conv(c, A, dilation=2, padding=2)
    second.weight = first.weight
    return Net(lambda s, x: s.a(x) * s.b(x).tanh(), a=first, b=second), A


@piece
def written_in_place(k, c):
    def forward(s, x):
        y = s.a(x)
        y[:, : k.n(C)] += s.b(x)
        return y

    both = torch.cat([C, B])
    return Net(forward, a=k.conv(c, both), b=k.conv(c, C)), both


@piece
def bare_matrix(k, c):
    def forward(s, x):
        return (x.permute(0, 2, 3, 1) @ s.matrix / 4).movedim(-1, 1)

    return Net(forward, matrix=k.parameter(c, A)), A


@piece
def token_mixing(k, c):
    """These linears run along the positions, with one row for each channel."""

    def forward(s, x):
        return x + s.b(s.a(x.flatten(2)).tanh()).view(x.shape)

    return Net(forward, a=k.linear(flags(16), B), b=k.linear(B, flags(16))), c


HEADS, DEPTH = flags(4, 1), 3
FUSED = HEADS.repeat_interleave(DEPTH)


def transformer(k, c, mix, **parts):
    """A block over the 16 positions as tokens, with embedding `A` and MLP units `B`."""

    def forward(s, x):
        tokens = s.embed(x).flatten(2).transpose(1, 2) + s.position
        tokens = tokens + mix(s, s.norm(tokens))
        tokens = tokens + s.mlp(tokens)
        return tokens.transpose(1, 2).reshape(x.shape[0], k.n(A), 4, 4)

    mlp = nn.Sequential(k.layer_norm(A), k.linear(A, B), nn.GELU(), k.linear(B, A))
    shared = {"embed": k.conv(c, A, 1), "position": k.parameter(1, 16, A), "mlp": mlp}
    return Net(forward, norm=k.layer_norm(A), **shared, **parts), A


def fused_attention(k, c, separate, attend):
    def mix(s, tokens):
        mixed = attend(s, *separate(s.qkv(tokens), tokens.shape[0], k.n(HEADS)))
        return s.out(mixed.transpose(1, 2).reshape(tokens.shape[0], 16, k.n(FUSED)))

    qkv, bias = k.linear(A, FUSED.repeat(3)), k.parameter(HEADS, 16, 16)
    return transformer(k, c, mix, qkv=qkv, out=k.linear(FUSED, A), bias=bias)


def stacked(qkv, batch, heads):
    return qkv.reshape(batch, 16, 3, heads, DEPTH).permute(2, 0, 3, 1, 4)


@piece
def attention_by_unbind(k, c):
    def attend(s, q, key, v):
        return functional.scaled_dot_product_attention(q, key, v, attn_mask=s.bias)

    return fused_attention(k, c, lambda *a: stacked(*a).unbind(0), attend)


@piece
def attention_by_indexing(k, c):
    def attend(s, q, key, v):
        return (q @ key.transpose(-2, -1) * DEPTH**-0.5 + s.bias).softmax(-1) @ v

    return fused_attention(k, c, lambda *a: [stacked(*a)[i] for i in range(3)], attend)


@piece
def attention_by_chunk(k, c):
    def separate(qkv, batch, heads):
        return [part.view(batch, 16, heads, -1).transpose(1, 2) for part in qkv.chunk(3, -1)]

    def attend(s, q, key, v):
        scores = torch.einsum("bhid,bhjd->bhij", q, key) + s.bias
        return torch.einsum("...ij,...jd->...id", scores.softmax(-1), v)

    return fused_attention(k, c, separate, attend)


def compose(k, names):
    """A classifier of 3x4x4 images, with the named pieces as its trunk."""
    layers, c = [k.block(flags(3), A)], A
    for name in names:
        layer, c = PIECES[name](k, c)
        layers.append(layer)
    return nn.Sequential(*layers, k.head(c))
