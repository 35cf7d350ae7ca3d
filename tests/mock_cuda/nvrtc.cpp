// The "cubin" is the source, which the mock driver compiles when it loads it.
#include <cstring>
#include <string>

using Program = std::string*;

extern "C" {
int nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 999, 0; }
int nvrtcCreateProgram(Program* p, const char* source) { return *p = new std::string(source), 0; }
int nvrtcCompileProgram(Program) { return 0; }
int nvrtcGetCUBINSize(Program p, size_t* size) { return *size = p->size() + 1, 0; }
int nvrtcGetCUBIN(Program p, char* out) { return strcpy(out, p->c_str()), 0; }
int nvrtcDestroyProgram(Program* p) { return delete *p, 0; }
// PyTorch's build for CUDA needs these to load. They fail, with NVRTC_ERROR_INTERNAL_ERROR.
int nvrtcGetPTX() { return 11; }
int nvrtcGetPTXSize() { return 11; }
int nvrtcGetProgramLog() { return 11; }
int nvrtcGetProgramLogSize() { return 11; }
}
