// The driver's calls that Cubelet makes, for one card whose memory is the host's.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

void run_grid(void (*)(const void*), const void*, bool, unsigned, unsigned, unsigned);

namespace {
enum Status { OK, INVALID = 1, NO_MEMORY = 2, BAD_IMAGE = 200, NO_CONTEXT = 201, NOT_FOUND = 500 };
enum CaptureStatus { UNSUPPORTED = 900, INVALIDATED = 901, IMPLICIT = 906 };
constexpr size_t MEMORY = size_t(8) << 30, MOST_PENDING = 1024;
using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
    bool blocking = false, invalid = false;
    Graph* capture = nullptr;
    std::deque<Work> pending;
    size_t finished = 0;

    void advance(size_t until) {
        while (finished < until) pending.front()(), pending.pop_front(), finished++;
    }
    size_t end() { return finished + pending.size(); }
    int add(Work work) {
        if (capture) return capture->push_back(work), OK;
        pending.push_back(work);
        return advance(pending.size() > MOST_PENDING ? end() : 0), OK;
    }
};
struct Event { Stream* stream; size_t place; std::shared_ptr<double> time; };
struct Kernel { std::string source; void (*entry)(const void*); size_t size; int shared = 48 << 10; };
struct Shape { unsigned grid[3], block[3], shared; };
struct Config { Shape shape; Stream* stream; };
struct Node { Kernel* kernel; Shape shape; void** arguments; };

// Never destroyed, since other threads may call while the process exits.
auto& lock = *new std::mutex;
auto& streams = *new std::vector<Stream*>{new Stream};
auto& blocks = *new std::map<char*, size_t>;
size_t used;
thread_local int depth;

Stream* find(Stream* handle) { return size_t(handle) <= 2 ? streams[0] : handle; }

int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

bool allocated(char* start, size_t size) {
    auto after = blocks.upper_bound(start);
    return after-- != blocks.begin() && start + size <= after->first + after->second;
}

// Whether a capture forbids waiting for this stream, or for all if it is null. Trying ends it.
bool forbidden(Stream* s, bool tried = true) {
    bool found = false;
    for (Stream* each : streams)
        if (each->capture && (!s || s == each || (s == streams[0] && each->blocking)))
            found = true, each->invalid |= tried;
    return found;
}

int drain() {
    if (forbidden(nullptr)) return UNSUPPORTED;
    for (size_t k = streams.size(); k--;) streams[k]->advance(streams[k]->end());
    return OK;
}

int prepare(Kernel* k, Shape s, void** arguments, Work* work) {
    if (int(s.shared) > k->shared || s.block[0] > 1024 || !s.grid[0]) return INVALID;
    const bool waits = k->source.find("sync") != std::string::npos;
    *work = [=, packed = std::string((char*)*arguments, k->size)] {
        run_grid(k->entry, packed.data(), waits, s.grid[0], s.block[0], s.shared);
    };
    return OK;
}
}  // namespace

#define CALL(name, ...) extern "C" int name(__VA_ARGS__)
#define LOCKED std::lock_guard<std::mutex> held(lock)
#define IN_CONTEXT LOCKED; if (!depth) return NO_CONTEXT

CALL(cuGetProcAddress_v2, const char* name, void** found, int, long, int* status) {
    *found = strcmp(name, "cuGetProcAddress") ? dlsym(RTLD_DEFAULT, name) : (void*)cuGetProcAddress_v2;
    return status && (*status = !*found), OK;
}
CALL(cuInit) { return setting("MOCK_CUDA_STATUS", OK); }
CALL(cuDriverGetVersion, int* v) { return *v = setting("MOCK_CUDA_VERSION", 13000), OK; }
CALL(cuDeviceGetCount, int* n) { return *n = 1, OK; }
CALL(cuDeviceGet, int* card) { return *card = 0, OK; }
CALL(cuDeviceGetName, char* name) { return strcpy(name, "mock card"), OK; }
CALL(cuDeviceTotalMem, size_t* n) { return *n = MEMORY, OK; }
CALL(cuDeviceGetAttribute, int* v, int which) {
    const std::map<int, int> known{{75, setting("MOCK_CUDA_MAJOR", 9)}, {76, 0}, {16, 4}, {97, 227 << 10}};
    return known.count(which) ? *v = known.at(which), OK : INVALID;
}

CALL(cuDevicePrimaryCtxRetain, void** context) { return *context = &used, OK; }
CALL(cuCtxPushCurrent) { return depth++, OK; }
CALL(cuCtxPopCurrent) { return depth ? depth--, OK : NO_CONTEXT; }
CALL(cuCtxGetCurrent, void** context) { return *context = depth ? &used : nullptr, OK; }
CALL(cuCtxSetCurrent) { return depth += !depth, OK; }
CALL(cuCtxSynchronize) { IN_CONTEXT; return drain(); }
CALL(cuThreadExchangeStreamCaptureMode) { return OK; }

CALL(cuMemAlloc, char** p, size_t size) {
    IN_CONTEXT;
    if (used + size > MEMORY) return NO_MEMORY;
    *p = (char*)aligned_alloc(256, (size + 255) / 256 * 256);
    memset(*p, 0xab, std::min<size_t>(size, 1 << 20));
    return used += blocks[*p] = size, OK;
}
CALL(cuMemFree, char* p) { IN_CONTEXT; return used -= blocks.at(p), blocks.erase(p), free(p), OK; }
CALL(cuMemHostAlloc, void** p, size_t size) { return *p = malloc(size), OK; }
CALL(cuMemHostGetDevicePointer, void** p, void* host) { return *p = host, OK; }
CALL(cuMemsetD8Async, char* p, unsigned char v, size_t n, Stream* s) {
    IN_CONTEXT;
    return allocated(p, n) ? find(s)->add([=] { memset(p, v, n); }) : INVALID;
}
CALL(cuMemcpyHtoDAsync, char* to, char* from, size_t n, Stream* s) {
    IN_CONTEXT;
    return allocated(to, n) ? find(s)->add([=] { memcpy(to, from, n); }) : INVALID;
}
CALL(cuMemcpyDtoHAsync, char* to, char* from, size_t n, Stream* s) {
    IN_CONTEXT;
    return allocated(from, n) ? find(s)->add([=] { memcpy(to, from, n); }) : INVALID;
}

CALL(cuStreamCreate, Stream** s, int flags) { IN_CONTEXT; return streams.push_back(*s = new Stream{!flags}), OK; }
CALL(cuStreamSynchronize, Stream* s) {
    IN_CONTEXT;
    return forbidden(find(s)) ? int(UNSUPPORTED) : (find(s)->advance(find(s)->end()), OK);
}
CALL(cuStreamIsCapturing, Stream* s, int* status) {
    IN_CONTEXT;
    *status = bool(find(s)->capture);
    return !*status && forbidden(find(s), false) ? int(IMPLICIT) : OK;
}
CALL(cuStreamBeginCapture, Stream* s) {
    IN_CONTEXT;
    if (s->blocking) streams[0]->advance(streams[0]->end());
    return s->capture = new Graph, s->invalid = false, OK;
}
CALL(cuStreamEndCapture, Stream* s, Graph** g) {
    IN_CONTEXT;
    return *g = s->capture, s->capture = nullptr, s->invalid ? int(INVALIDATED) : OK;
}
CALL(cuStreamWaitEvent, Stream* s, Event* e) {
    IN_CONTEXT;
    return find(s)->add([then = *e] { then.stream->advance(then.place); });
}
CALL(cuEventCreate, Event** e) { IN_CONTEXT; return *e = new Event, OK; }
CALL(cuEventRecord, Event* e, Stream* s) {
    IN_CONTEXT;
    *e = {find(s), find(s)->end() + 1, std::make_shared<double>()};
    return find(s)->add([time = e->time] {
        timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        *time = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    });
}
CALL(cuEventSynchronize, Event* e) { LOCKED; return e->stream->advance(e->place), OK; }
CALL(cuEventQuery, Event* e) { return cuEventSynchronize(e); }
CALL(cuEventElapsedTime, float* ms, Event* a, Event* b) { return *ms = *b->time - *a->time, OK; }

CALL(cuModuleLoadData, Kernel** k, const char* source) { IN_CONTEXT; return *k = new Kernel{source}, OK; }
CALL(cuModuleGetFunction, Kernel** function, Kernel* k, const char* name) {
    std::string path = getenv("MOCK_CUDA_FOLDER") + ("/" + std::to_string(getpid()));
    path += "-" + std::to_string(size_t(k));
    std::ofstream(path) << k->source << "extern \"C\" { unsigned long mock_size = sizeof(Arguments);"
                        << "void mock_entry(Arguments* in) { " << name << "(*in); } }\n";
    const std::string command = getenv("MOCK_CUDA_COMPILE") + (" '" + path + "' -o '" + path + ".so'");
    if (system(("unset LD_PRELOAD; " + command + " -lgcc -lm").c_str())) return BAD_IMAGE;
    void* library = dlopen((path + ".so").c_str(), RTLD_NOW);
    unlink(path.c_str()), unlink((path + ".so").c_str());
    if (!library) return fputs(dlerror(), stderr), NOT_FOUND;
    k->entry = (void (*)(const void*))dlsym(library, "mock_entry");
    k->size = *(size_t*)dlsym(library, "mock_size");
    return *function = k, OK;
}
CALL(cuFuncSetAttribute, Kernel* k, int which, int v) { return which == 8 ? k->shared = v, OK : INVALID; }
CALL(cuLaunchKernelEx, Config* c, Kernel* k, void** arguments) {
    IN_CONTEXT;
    Work work;
    return prepare(k, c->shape, arguments, &work) ? INVALID : find(c->stream)->add(work);
}

CALL(cuGraphCreate, Graph** g) { return *g = new Graph, OK; }
CALL(cuGraphAddKernelNode, size_t* node, Graph* g, size_t* before, size_t count, Node* n) {
    const bool chained = g->empty() ? !count : count == 1 && *before == g->size();
    g->emplace_back();
    return *node = g->size(), chained ? prepare(n->kernel, n->shape, n->arguments, &g->back()) : INVALID;
}
CALL(cuGraphInstantiateWithFlags, Graph** ready, Graph* g) { return *ready = new Graph(*g), OK; }
CALL(cuGraphDestroy, Graph* g) { return delete g, OK; }
CALL(cuGraphExecDestroy, Graph* g) { return delete g, OK; }
CALL(cuGraphLaunch, Graph* g, Stream* s) {
    IN_CONTEXT;
    for (Work& work : *g) find(s)->add(work);
    return OK;
}
