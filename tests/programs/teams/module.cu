// A module as DeepEP V2 would compile it, with a kernel of our own.
#include <cclscope/team.h>

#include "../../../nccl-patches/deepep/v2.h"

struct DevComm {
  int rank, nRanks;
};

extern "C" __global__ void dispatch(int rank, int ranks) {
  cclscope::team::Operation operation(cclscope::deepep::team_of(DevComm{rank, ranks}), cclscope::team::DISPATCH);
  operation.phase(CCLSCOPE_SPAN_SEND);
}
