"""Loads a release and predicts. It needs NumPy, the engine's library and what reads the items, and never the compiler.

Planning imports the declarations of tasks and backends from here, so modules take `np` from `lazy`, and import other
libraries where they use them.
"""

import os

# Both runtimes report home unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
