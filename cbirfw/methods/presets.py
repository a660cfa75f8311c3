"""The built-in methods, in their text form."""

DEFAULT_PRESET = "classic"
TEXT_PRESET = "text"
"""The method of a text query if the index's own method does not support text."""

PRESETS = {
    "classic": (
        "whole + scene | classic | whiten(0.4, within_images=True) | join | balance({'whole': 4})"
        " | pca(384) | whiten | unit | smooth(share=0.55) | unit | quantise;"
        " whole + five + grid(4, overlap=0.4) | classic | pca(64) | whiten | unit | quantise | kernel"
        " | originals"
    ),
    "deep": (
        "whole | vit + classic | favour(0.7) | pca(384) | unit | smooth(share=0.35) | unit | quantise;"
        " whole + five + grid(3) + grid(6) | vit | pca(96) | unit | quantise | kernel | outline"
    ),
    "smart": (
        "whole | meaning + vit + classic + colour_layout | balance({'meaning': 12, 'vit': 3, 'layout': 20})"
        " | rename({'vit': 'shape', 'saturation': 'colour', 'patterns': 'texture', 'edges': 'texture',"
        " 'shading': 'texture', 'shadows': 'texture'}) | pca(768)"
        " | blend({'meaning': 43, 'shape': 22, 'colour': 16, 'texture': 18, 'layout': 1},"
        " whitened=['colour', 'texture'], literal=['layout'])"
        " | smooth_features(6, 0.35, spared=['layout']) | quantise;"
        " whole + five + grid(4) | meaning + vit | rename({'vit': 'shape'})"
        " | blend({'meaning': 63, 'shape': 37}) | pca(192) | smooth_features(30, 0.3) | unit | quantise"
        " | swing | outline(7)"
    ),
    "detail": "whole | classic | pca(128) | whiten | unit | quantise | kernel | sift | verify",
    "text": "whole | siglip | quantise | kernel",
    "hsiao": "whole | dct; five | dct | best_region",
    "tian": "whole + grid(3) | moments + wavelet | roi_overlap",
}
