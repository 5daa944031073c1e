"""Every error that a user can cause. Each message names the cause and the way out."""


class AnychipError(Exception):
    """The base of all of anychip's errors."""


class CompileError(AnychipError):
    """The model could not be exported or built."""


class RefusalError(CompileError):
    """The cause is in the weights, the data or an extension, so compiling in another way would not help."""


class ArtifactError(AnychipError):
    """The file is missing, damaged, or not one that this release can read."""


class DeviceError(AnychipError):
    """No usable device fits the file, or the device failed."""


class InputError(AnychipError):
    """The arguments of a call do not fit what the model was compiled for."""


class WeightsError(AnychipError):
    """The weights are missing or do not fit the model."""


class MismatchError(AnychipError):
    """Compiled code gave other results than PyTorch."""
