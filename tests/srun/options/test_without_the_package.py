"""While the package is being replaced, the real srun gets a step without Stepwire's own flags."""

from stepwire.srun.options.table import options_of
from stepwire.srun.start_command import OWN_SWITCHES, OWN_WITH_VALUE, without_own_flags


def test_the_flags_are_those_of_the_table():
    own = [option for option in options_of("srun") if option.own and option.flag != "--detach"]
    assert {each.flag for each in own if each.takes == "value"} == set(OWN_WITH_VALUE)
    assert {each.flag for each in own if each.takes == "nothing"} == set(OWN_SWITCHES)


def test_the_programs_own_words_stay():
    words = "-N 2 --notify true --carry --set-env=A=b=c -l --hang-after=5 sh --notify x --carry".split()
    environment = {}
    assert without_own_flags(words, environment) == "-N 2 -l sh --notify x --carry".split()
    assert environment == {b"A": b"b=c"}
