package rpc

import (
	"errors"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"

	"github.com/dedup/dedup/internal/call"
)

// CodeOf is given the value and the error of a Peek, and returns the code that the call's retries get.
// It reports false unless they are a call's stored response or final error.
func CodeOf(result []byte, err error) (_ code.Code, ok bool) {
	if final, isFinal := errors.AsType[*call.Detailed](err); isFinal {
		status, _ := decodeStatus(final.Detail)
		return code.Code(status.GetCode()), status != nil
	}
	response, err := decodeResponse(result)
	return code.Code_OK, err == nil && strings.HasPrefix(response.Wrapped.GetTypeUrl(), "type.googleapis.com/")
}
