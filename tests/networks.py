"""The options of diffusers networks that are small enough for tests."""

_NARROW = {"block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 2}
TINY_UNET = {
    "config": {
        **_NARROW,
        "down_block_types": ["DownBlock2D"] * 2,
        "up_block_types": ["UpBlock2D"] * 2,
        "add_attention": False,
    }
}
TINY_CONDITIONAL_UNET = {
    "network": "UNet2DConditionModel",
    "config": {
        **_NARROW,
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "UpBlock2D"],
        "cross_attention_dim": 6,
        "attention_head_dim": 2,
    },
}
TINY_AUTOENCODER = {
    "config": {
        **_NARROW,
        "down_block_types": ["DownEncoderBlock2D"] * 2,
        "up_block_types": ["UpDecoderBlock2D"] * 2,
        "mid_block_add_attention": False,
    }
}
