"""Every field that can be named is simulated as it is then published."""

import mujoco
import numpy as np
import pytest

from sim2real_calib.errors import InputError
from sim2real_calib.logs.recording import Channel, Recording
from sim2real_calib.mjcf_fit.fields import FIELDS, find_fields
from sim2real_calib.mjcf_fit.model import Rig, Unknown, read_unknowns
from sim2real_calib.mjcf_fit.signals import InitialStates, outputs_of, runs_of, signals
from sim2real_calib.mjcf_fit.simulator import Simulator

XML = """
<mujoco>
  <compiler angle="radian"/>
  <option wind="0.1 0 0" density="1" viscosity="0.01"/>
  <worldbody>
    <geom name="floor" type="plane" size="1 1 0.1"/>
    <body name="x" pos="0.1 0 0.5">
      <inertial pos="0.1 0 0" mass="0.5" diaginertia="0.01 0.01 0.01"/>
      <joint name="x" axis="0 1 0" range="-0.1 0.1" ref="0.01" springref="0.02" stiffness="0.1"
             damping="0.01" frictionloss="0.01" armature="0.01"/>
      <site name="x" pos="0.2 0 0"/>
      <body name="y" pos="0.2 0 0"><joint name="y"/><geom size="0.02" pos="0 0.1 0"/></body>
    </body>
    <body pos="1 0 0.06"><freejoint name="ball"/><geom name="x" size="0.05"/></body>
    <body pos="2 0 0.06"><freejoint/><geom name="paired" size="0.05"/></body>
  </worldbody>
  <contact><pair name="x" geom1="paired" geom2="floor"/></contact>
  <tendon>
    <fixed name="x" stiffness="0.1" damping="0.01" frictionloss="0.01">
      <joint joint="y" coef="1"/>
    </fixed>
  </tendon>
  <equality><joint name="x" joint1="x" joint2="y"/></equality>
  <actuator>
    <position name="x" joint="y" kp="5" kv="0.1" timeconst="0.02" forcerange="-0.5 0.5"
              delay="0.005" nsample="4" interp="linear"/>
  </actuator>
  <sensor>
    <framepos name="x" objtype="site" objname="x" delay="0.005" nsample="4" interp="linear"/>
  </sensor>
</mujoco>
"""
TIME_S = np.arange(0, 0.3, 0.002)


def stock():
    spec = mujoco.MjSpec.from_string(XML)
    return Rig(spec, spec.compile())


def recording(**columns):
    return Recording("log", {name: Channel(TIME_S, values) for name, values in columns.items()})


@pytest.mark.parametrize("path", [f"{kind}/x/{name}" for kind in FIELDS for name in FIELDS[kind]])
def test_a_field_survives_the_mjcf(path):
    path = path.replace("option/x", "option") + (
        "/2" if path.endswith(("gravity", "biasprm")) else "/0"
    )
    rig = stock().bound({"p": Unknown(path, 0.5, 1.05, scale=True, start=0.8)})
    published = mujoco.MjSpec.from_string(rig.at(values := rig.space.medians).spec.to_xml())
    reloaded = Rig(published, published.compile())
    (before,), (after,) = (find_fields(r.spec, r.model, path, False) for r in (rig, reloaded))
    assert after.value == pytest.approx(0.8 * before.value, rel=1e-5)

    log = recording(**dict.fromkeys(["x_cmd", "x_pos", "x_z", "ball_pos_z"], np.sin(9 * TIME_S)))
    outputs = outputs_of(rig.model, [log])
    segment = InitialStates(rig.model, outputs, np.ones(3)).as_modelled(
        *runs_of(rig.model, log, outputs)
    )
    batched = Simulator(rig, outputs).predict(values, segment)
    assert batched == pytest.approx(Simulator(reloaded, outputs).predict({}, segment), abs=1e-5)


@pytest.mark.parametrize(("least", "bound"), [(0, 0.004), (-1000, -1000)])
def test_only_a_time_constant_is_kept_above_two_steps(least, bound):
    (binding,) = stock().bound({"p": Unknown("geom/x/solref/0", least, 1)}).bindings
    assert binding.parameter.low == bound


def test_flipped_quaternions_are_made_continuous():
    model, signs = stock().model, np.where(np.arange(len(TIME_S)) % 7 < 3, 1, -1)
    turn = np.array([np.cos(TIME_S), np.sin(TIME_S), 0 * TIME_S, 0 * TIME_S])
    log = recording(**{f"ball_pos_{3 + entry}": signs * turn[entry] for entry in range(4)})
    (run,) = runs_of(model, log, outputs_of(model, [log]))
    assert run.motion.readings == pytest.approx(turn.T)
    assert "ball_pos_w" not in signals(model)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{field: body/x/mas, min: 0, max: 1}", "Valid: mass, inertia"),
        ("{field: body/z/mass, min: 0, max: 1}", "Valid: world, x, y"),
        ("{field: geom/x/solref, min: 0, max: 1}", "solref/0, solref/1"),
        ("{field: geom/x/solref/0, min: 0, max: 0.003}", "under two steps"),
        ("{field: body/x/mass, min: -1, max: 1}", "cannot be negative"),
        ("{field: body/x/mass, min: 2, max: 1}", "less than max"),
        ("{field: body/x/mass, min: 0,5, max: 1}", "decimal point"),
        ("{field: body/x/mass, min: low, max: 1}", "not a plain number"),
        ("3", "must look like"),
        ("{field: joint/ball/ref, min: 0, max: 1}", "only a hinge or a slide"),
        ("{field: body/x/mass, max: 1}", "lacks 'min'"),
        ("{field: body/x/mass, min: 0, max: 1, prior: 3}", "a prior must look like"),
        ("{field: body/x/mass, min: 0, max: 1}\nq: {field: body/*/mass, min: 0, max: 1}", "both"),
    ],
)
def test_a_wrong_entry_is_refused_with_its_cause(tmp_path, entry, message):
    (path := tmp_path / "p.yaml").write_text(f"p: {entry}")
    with pytest.raises(InputError, match=message):
        stock().bound(read_unknowns(path))
