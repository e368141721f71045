from tests.machines import run_python


def test_a_damaged_cpu_image_never_crashes_the_linker():
    source = """
        import random
        import baregpu as bg
        from tests.conformance.kernels import add, assert_works, image_of

        device, chance, refused = bg.device("cpu"), random.Random(0), 0
        for _ in range(600):
            image = bytearray(image_of(add, device).code)
            image[chance.randrange(len(image))] ^= chance.randrange(1, 256)
            try:
                device.load(image, "add")
            except bg.CompileError:
                refused += 1
        assert_works(device)
        print(refused)
    """
    assert int(run_python(source)) > 300
