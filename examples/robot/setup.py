from setuptools import setup

NAME = "rangeseg_ros"

setup(
    name=NAME,
    version="0.3.0",
    packages=[NAME],
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml", "large_clouds.xml"]),
        (f"share/{NAME}/launch", ["launch/node.launch.xml"]),
        (f"share/{NAME}/config", ["config/node.yaml"]),
    ],
    entry_points={"console_scripts": [f"node = {NAME}.node:main"]},
)
