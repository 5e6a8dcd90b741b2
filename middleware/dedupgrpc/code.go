package dedupgrpc

import (
	"google.golang.org/grpc/codes"

	"github.com/dedup/dedup/middleware/internal/rpc"
)

// CodeOf returns the code of a recorded call, also of Connect's, for a tool that has neither the call's parts nor its types.
// It takes the value and the error of [dedup.Guard.PeekStored], and reports false unless they have the form of a call's outcome.
func CodeOf(result []byte, err error) (_ codes.Code, ok bool) {
	code, ok := rpc.CodeOf(result, err)
	return codes.Code(code), ok
}
