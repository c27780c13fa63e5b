"""The versions of Paddle and its trainers."""

import paddle


def require_paddle_3(feature: str) -> None:
    if int(paddle.__version__.split(".")[0]) == 2:
        raise RuntimeError(f"{feature} needs Paddle 3, and this is {paddle.__version__}. Upgrade Paddle to use it.")
