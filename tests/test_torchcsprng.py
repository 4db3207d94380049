import pytest
import torch
import torchcsprng as csprng
from hypothesis import given
from hypothesis import strategies as st

from falkor_torch import ops
from tests import oracle
from tests.inputs import every_dtype, raw_bytes

KEY = torch.arange(16, dtype=torch.uint8)
MODES = pytest.mark.parametrize("mode", ["ecb", "ctr"])


def counting(n):
    return torch.arange(n, dtype=torch.uint8)


def zeros(n):
    return torch.zeros(n, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("mode", "source", "target", "answer"),
    [
        (
            "ecb",
            counting(20),
            zeros(32),
            "0a940bb5416ef045f1c39458c653ea5a6abfb8b0f4c93f0884e4b438ef4e47d1",
        ),
        (
            "ctr",
            counting(20),
            zeros(32),
            "c6a03934838a5d8567468b69adc5d676f36dc170dd7c87a09aff0e3e60e09c82",
        ),
        ("ecb", counting(32)[::2], zeros(16), "ba8c2bb6a178805d061260196db96eaa"),
        ("ecb", counting(32).view(4, 8).t(), zeros(32), "07feef74e1d5036e900eee118e949293"),
        ("ecb", counting(32), zeros(32).view(4, 8).t(), "f0ea0392455a6e93"),
        (
            "ctr",
            zeros(4800),
            zeros(4800),
            "b7ea8de5f7cbb057c630137e500d16338b02ee4209a96462cf46867b5da5d3b9",
        ),
    ],
)
def test_it_ends_as_torchcsprng_0_2_1_did(mode, source, target, answer):
    assert raw_bytes(csprng.encrypt(source, target, KEY, "aes128", mode)).hex().endswith(answer)


@MODES
@given(data=st.binary(max_size=400), key=st.binary(min_size=16, max_size=16))
def test_it_equals_openssl_and_drops_the_padding(mode, data, key):
    expected = oracle.legacy_encrypt(key, mode, data)
    plain, key = (torch.tensor(list(each), dtype=torch.uint8) for each in (data, key))
    sealed = csprng.encrypt(plain, zeros(len(expected)), key, "aes128", mode)
    assert bytes(sealed.tolist()) == expected
    assert torch.equal(csprng.decrypt(sealed, zeros(len(data)), key, "aes128", mode), plain)


@MODES
def test_any_dtype_and_in_place(mode, threads):
    key = KEY.view(torch.float64)
    for tensor in every_dtype((32, 700)).values():
        original = raw_bytes(tensor)
        assert csprng.encrypt(tensor, tensor, key, "aes128", mode) is tensor
        assert raw_bytes(tensor) == oracle.legacy_encrypt(raw_bytes(key), mode, original)
        opened = csprng.decrypt(tensor, torch.empty(len(original) // 4), key, "aes128", mode)
        assert raw_bytes(opened) == original


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: csprng.encrypt(zeros(20), zeros(20), KEY, "aes128", "ctr"), "need 32"),
        (lambda: csprng.encrypt(zeros(20), zeros(48), KEY, "aes128", "ctr"), "need 32"),
        (lambda: csprng.decrypt(zeros(32), zeros(16), KEY, "aes128", "ctr"), "need 16"),
        (lambda: csprng.decrypt(zeros(20), zeros(20), KEY, "aes128", "ctr"), "need 32"),
        (lambda: csprng.encrypt(zeros(16), zeros(16), zeros(32), "aes128", "ctr"), "16 bytes"),
        (lambda: csprng.encrypt(zeros(16), zeros(16), KEY, "aes256", "ctr"), "aes128"),
        (
            lambda: csprng.encrypt(zeros(8).expand(2, 8), zeros(16), KEY, "aes128", "ctr"),
            "expanded",
        ),
        (lambda: csprng.encrypt(zeros(16), zeros(16), KEY, "aes128", "cbc"), "ecb"),
    ],
)
def test_misuse_is_a_runtime_error_as_it_was(call, cause):
    with pytest.raises(RuntimeError, match=cause):
        call()


def test_generators():
    def draw(generator):
        assert ops.is_ours(generator)
        return tuple(torch.randint(2**62, (2,), generator=generator).tolist())

    unseeded = [csprng.create_random_device_generator, csprng.create_mt19937_generator] * 2
    unseeded.append(lambda: csprng.create_random_device_generator("/dev/urandom"))
    assert len({draw(make()) for make in unseeded}) == 5
    assert len({draw(csprng.create_mt19937_generator(seed)) for seed in (1, 1, 2**32 + 1)}) == 2

    key = csprng.aes128_key_tensor(generator=csprng.create_random_device_generator())
    assert (key.dtype, key.shape) == (torch.uint8, (16,))
    mine, yours = csprng.create_const_generator(key), csprng.create_const_generator(key)
    assert draw(mine) == draw(yours) != draw(mine) == draw(yours)


def test_no_key_comes_from_a_mersenne_twister():
    with pytest.raises(ValueError, match="can be predicted"):
        csprng.aes128_key_tensor(torch.Generator())


def test_its_other_names():
    assert csprng.supports_cuda() == torch.cuda.is_available()
    assert csprng.__version__.startswith("0.2.1")
    assert "falkor" in csprng.git_version


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unmodified_opacus_draws_its_noise_and_batches_from_it():
    opacus = pytest.importorskip("opacus")

    def trained_weights():
        torch.manual_seed(0)
        model, rows = torch.nn.Linear(500, 1), torch.utils.data.TensorDataset(torch.zeros(40, 500))
        before = model.weight.detach().clone()
        engine = opacus.PrivacyEngine(secure_mode=True)
        model, optimiser, loader = engine.make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=1),
            data_loader=torch.utils.data.DataLoader(rows, batch_size=20),
            noise_multiplier=2.0,
            max_grad_norm=1.0,
        )
        assert ops.is_ours(optimiser.generator)
        assert ops.is_ours(loader.generator)
        model(next(iter(loader))[0]).mean().backward()
        optimiser.step()
        return model._module.weight.detach() - before

    noise = trained_weights()
    assert noise.std().item() == pytest.approx(2.0 / 20, rel=0.25)
    assert not torch.equal(noise, trained_weights())
