package dedupgrpc

import (
	"errors"
	"slices"

	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc/status"

	"github.com/dedup/dedup/internal/call"
)

// statusErrors implements rpc.Errors for grpc-go.
type statusErrors struct{}

type statusError interface {
	error
	GRPCStatus() *status.Status
}

func (statusErrors) StatusIn(err error) (*spb.Status, bool) {
	own, ok := errors.AsType[statusError](err)
	if !ok {
		return nil, false
	}
	return own.GRPCStatus().Proto(), true
}

// MessageOf does as gRPC itself, where words that were wrapped round a status become part of its message.
func (statusErrors) MessageOf(err error, s *spb.Status) string {
	if text := err.Error(); text != status.ErrorProto(s).Error() {
		return text
	}
	return s.GetMessage()
}

func (statusErrors) HasCode(err error, codes []code.Code) bool {
	return call.Every(err, func(e statusError) bool { return slices.Contains(codes, code.Code(e.GRPCStatus().Code())) })
}

func (statusErrors) New(s *spb.Status, cause error) error {
	if cause == nil {
		return status.ErrorProto(s)
	}
	return causeWithStatus{cause, status.FromProto(s)}
}

// A causeWithStatus tells gRPC what to send, and still shows outer interceptors the error.
type causeWithStatus struct {
	error
	status *status.Status
}

func (e causeWithStatus) GRPCStatus() *status.Status { return e.status }
func (e causeWithStatus) Unwrap() error              { return e.error }
