"""Point-cloud files written by hand, and the libraries that tests of them need."""

import importlib

import numpy as np
import pytest

import spconv_gs as sg

UTM = np.array([[513748.12, 5403125.07, 289.92], [513749.55, 5403126.91, 290.5], [513751.01, 5403124.33, -3.25]])
WKT = (
    'PROJCS["WGS 84 / UTM zone 32N",GEOGCS["WGS 84",DATUM["WGS_1984",SPHEROID["WGS 84",6378137,298.257223563]],'
    'PRIMEM["Greenwich",0],UNIT["degree",0.0174532925199433]],PROJECTION["Transverse_Mercator"],'
    'PARAMETER["latitude_of_origin",0],PARAMETER["central_meridian",9],PARAMETER["scale_factor",0.9996],'
    'PARAMETER["false_easting",500000],PARAMETER["false_northing",0],UNIT["metre",1],AUTHORITY["EPSG","32632"]]'
)


def library(name):
    """Skips the test if it cannot be imported, as Open3D cannot without the system's libusb."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        pytest.skip(f"needs {name}: {error}")


def needs_reader(name):
    for module in {"las": ["laspy"], "laz": ["laspy"], "npz": [], "bin": []}.get(str(name)[-3:], ["bs4", "pandas"]):
        library(module)


def read(path, content, **options):
    needs_reader(path)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sg.io.read_points(path, **options)
