"""The optimizers of TensorFlow 1. Those of TensorFlow 2 are Keras's."""

from ckptfmt._frameworks.forms import Form, Framework, Setting
from ckptfmt._frameworks.tensorflow import NAME
from ckptfmt._model.roles import Role

BETA1, BETA2 = Setting("beta1", 0.9), Setting("beta2", 0.999)

TENSORFLOW = Framework(
    name=NAME,
    records_algorithm=False,
    forms={
        "sgd": Form(
            slots={Role.MOMENTUM: "momentum"},
            settings={
                "momentum": Setting("momentum", 0.0),
                "nesterov": Setting("use_nesterov", False),
            },
        ),
        "adam": Form(
            slots={Role.FIRST_MOMENT: "m", Role.SECOND_MOMENT: "v"},
            settings={"beta1": BETA1, "beta2": BETA2, "epsilon": Setting("epsilon", 1e-8)},
            epsilon="before the bias correction",
        ),
        "rmsprop": Form(
            slots={Role.SECOND_MOMENT: "rms", Role.FIRST_MOMENT: "mg", Role.MOMENTUM: "momentum"},
            settings={
                "beta2": Setting("decay", 0.9),
                "epsilon": Setting("epsilon", 1e-10),
                "momentum": Setting("momentum", 0.0),
                "centered": Setting("centered", False),
            },
            epsilon="inside the root",
            rate_in_momentum=1,
        ),
        "adagrad": Form(
            slots={Role.SQUARED_SUM: "accumulator"},
            settings={},
            fixed={"epsilon": 0.0},
            epsilon="inside the root",
        ),
        "adadelta": Form(
            slots={Role.SECOND_MOMENT: "accum", Role.SQUARED_UPDATE: "accum_update"},
            settings={"beta2": Setting("rho", 0.95), "epsilon": Setting("epsilon", 1e-8)},
            epsilon="inside the root",
        ),
    },
)

# The name that an optimizer gives its slots' variables → its algorithm, and each list of slots that
# it may make, in their order. The variables are numbered, as in "Adam" and "Adam_1".
NUMBERED_SLOTS: dict[str, tuple[str, list[tuple[str, ...]]]] = {
    "Adam": ("adam", [("m", "v")]),
    "Momentum": ("sgd", [("momentum",)]),
    "RMSProp": ("rmsprop", [("rms", "momentum"), ("rms", "mg", "momentum")]),
    "Adagrad": ("adagrad", [("accumulator",)]),
    "Adadelta": ("adadelta", [("accum", "accum_update")]),
    "Ftrl": ("ftrl", [("accum", "linear")]),
}
# BERT's optimizer, which lacks Adam's bias correction, and LAMB have these.
BERT_SLOTS = {"adam_m": Role.FIRST_MOMENT, "adam_v": Role.SECOND_MOMENT}
AVERAGE_SUFFIX = "ExponentialMovingAverage"
