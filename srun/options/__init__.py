"""The options of srun, sbatch and salloc: from words, #SBATCH lines, variables or keywords to specs."""

from stepwire.srun.options.help import help_text
from stepwire.srun.options.keywords import keywords_to_argv
from stepwire.srun.options.parse import backend_flag, parse_command_line, split_sbatch_arguments
from stepwire.srun.options.parsed import Options
from stepwire.srun.options.process import allocation_environment
from stepwire.srun.options.script import clean_script, for_real_sbatch, wrap_script
from stepwire.srun.options.specs import forwarding, job_spec, step_spec
from stepwire.srun.options.values import parse_label_format, parse_signal

__all__ = [
    "Options",
    "allocation_environment",
    "backend_flag",
    "clean_script",
    "for_real_sbatch",
    "forwarding",
    "help_text",
    "job_spec",
    "keywords_to_argv",
    "parse_command_line",
    "parse_label_format",
    "parse_signal",
    "split_sbatch_arguments",
    "step_spec",
    "wrap_script",
]
