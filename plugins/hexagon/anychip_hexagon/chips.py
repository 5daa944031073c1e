"""The targets, each with the options by which Qualcomm's compiler knows it."""

CHIPS = {"npu:hexagon-v73": {"htp_arch": "73", "soc_model": "43"}}  # 43 is the Snapdragon 8 Gen 2
