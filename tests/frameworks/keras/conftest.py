from tests.frameworks.keras.models import files, keras  # noqa: F401
