import pytest

from tests.support import server
from tests.support.project import Project


@pytest.fixture(scope="session")
def several(tmp_path_factory):
    """One server, with a release of arrays, an embedder, a reranker and a classifier of images."""
    project = Project(tmp_path_factory.mktemp("served"), None)
    folders = [server.publish(project, "cnn"), server.embedder(project), server.reranker(project)]
    with server.serve(project, *folders, server.colours(project), "--max-body", 1, "--max-items", 64) as running:
        running.project = project
        yield running
