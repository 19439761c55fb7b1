"""The main job for a trained SevenNet, on a GPU, real or simulated."""

from sevenn.calculator import SevenNetCalculator

from tests.gpu_support import ON_A_GPU, check_compile_and_run, further_export

pytestmark = ON_A_GPU


@further_export
def test_compile_and_run_label_a_file_as_7net_0_does(tmp_path):
    check_compile_and_run("7net-0", SevenNetCalculator("7net-0", device="cpu"), tmp_path)
