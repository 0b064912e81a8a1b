from provision.environment.imports import check_imports
from provision.environment.model import open_environment
from tests.support.projects import write_files

FINDER = """\
import importlib.util, sys
class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.util.spec_from_file_location(name, __file__) if name == "ops" else None
sys.meta_path.append(Finder)
"""


def test_a_directory_that_hides_an_editable_module_fails_the_check(project, tmp_path):
    project.create()
    write_files(project.site, {"finder.py": FINDER, "finder.pth": "import finder"})
    write_files(tmp_path, {"ops/setup.py": "", "models/layers.py": ""})
    hidden, namespace = check_imports(open_environment(project.prefix), ["ops", "models"], tmp_path)
    assert (hidden.status, namespace.status) == ("failed", "passed")
    assert "hides the editable module" in hidden.detail
