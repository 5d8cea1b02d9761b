import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from optimizer.core.storage import remote
from optimizer.pipeline.caching.cache import Cache


class QueryLength(BaseHTTPRequestHandler):
    """Every file holds the length of its query."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("Content-Length", "2")
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"%02d" % len(self.path.partition("?")[2]))


def test_urls_that_differ_in_query_or_user_are_different_files(isolated):
    with ThreadingHTTPServer(("127.0.0.1", 0), QueryLength) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        file = f"127.0.0.1:{server.server_port}/data.npz"
        urls = [f"http://{file}?sig=hunter2", f"http://{file}?sig=hunter22", f"http://me:hunter2@{file}?sig=hunter2"]
        copies = [remote.localize(url) for url in urls]
        server.shutdown()
    assert [path.read_text() for path in copies] == ["11", "12", "11"]
    assert len(set(copies)) == len({Cache(url).folder for url in urls}) == 3
    for path in copies:
        assert "hunter" not in f"{path}{(path.parents[1] / 'index.json').read_text()}"


def test_a_cause_that_is_cut_short_shows_no_password():
    assert "hunt" not in remote.cause(OSError(f"{'x' * 275} http://me:hunter2@127.0.0.1/file"))
