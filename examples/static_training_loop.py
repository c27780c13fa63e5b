"""A static training loop whose moments and fp32 weights live on the host.

    python examples/static_training_loop.py

It fits a small network to a sine. On an accelerator it runs in bfloat16; the CPU has no half-precision matmul.
"""

import numpy as np
import paddle
from paddle import nn

from trainer_plugins.static import offload_master_parameters, offload_optimizer_state


def main() -> None:
    paddle.enable_static()
    main_program, startup_program = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(main_program, startup_program):
        model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
        x, y = paddle.static.data("x", [-1, 1]), paddle.static.data("y", [-1, 1])
        with paddle.amp.auto_cast(paddle.get_device() != "cpu", dtype="bfloat16"):
            prediction = model(x)
        loss = nn.functional.mse_loss(prediction.astype("float32"), y)
        paddle.optimizer.AdamW(0.01, parameters=model.parameters()).minimize(loss)

    print("State:  ", offload_optimizer_state(main_program, startup_program))
    print("Weights:", offload_master_parameters(main_program, startup_program))

    executor = paddle.static.Executor()
    executor.run(startup_program)
    random = np.random.default_rng(0)
    for step in range(301):
        points = random.uniform(-3, 3, (64, 1)).astype("float32")
        (value,) = executor.run(main_program, {"x": points, "y": np.sin(points)}, [loss])
        if step % 100 == 0:
            print(f"Step {step}: loss {value:.4f}")


if __name__ == "__main__":
    main()
