"""A stand-in for Visual Studio: its directories, and a `vcvarsall.bat` that sets what the real one sets."""

VCVARSALL = r"""@echo off
echo ** Visual Studio Developer Command Prompt
for /f "tokens=1-3 delims== " %%a in ("%*") do set "VCToolsVersion=%%c"
set "__VSCMD_PREINIT_PATH=%PATH%"
set "VSCMD_ARG_TGT_ARCH=%1"
cd ..\..
set "VCToolsInstallDir=%CD%\Tools\MSVC\%VCToolsVersion%\"
set "INCLUDE=%VCToolsInstallDir%include;%INCLUDE%"
set "PATH=%VCToolsInstallDir%bin\HostX64\x64;%PATH%"
if exist sdk set "WindowsSdkDir=%CD%\sdk\"
exit /b 0
"""


def create_visual_studio(directory, *toolsets):
    for toolset in toolsets:
        compiler = directory / "VC/Tools/MSVC" / toolset / "bin/Hostx64/x64/cl.exe"
        compiler.parent.mkdir(parents=True)
        compiler.touch()
    for name in ("Auxiliary/Build", "sdk"):
        (directory / "VC" / name).mkdir(parents=True)
    (directory / "VC/Auxiliary/Build/vcvarsall.bat").write_text(VCVARSALL, newline="\r\n")
    return directory


def get_vswhere_path(program_files):
    path = program_files / "Microsoft Visual Studio/Installer/vswhere.exe"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
