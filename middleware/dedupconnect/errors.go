package dedupconnect

import (
	"errors"
	"net/http"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/genproto/googleapis/rpc/code"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/dedup/dedup/internal/call"
)

// connectErrors implements rpc.Errors for Connect.
type connectErrors struct{}

// connectErrorIn returns the error that Connect would send for err, or nil.
func connectErrorIn(err error) *connect.Error {
	own, _ := errors.AsType[*connect.Error](err)
	return own
}

func (connectErrors) StatusIn(err error) (*spb.Status, bool) {
	own := connectErrorIn(err)
	if own == nil {
		return nil, false
	}
	s := &spb.Status{Code: int32(own.Code()), Message: own.Message()}
	for _, detail := range own.Details() {
		s.Details = append(s.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return s, true
}

// MessageOf does as Connect itself, which sends none of the words that were wrapped round its error.
func (connectErrors) MessageOf(_ error, s *spb.Status) string { return s.GetMessage() }

func (connectErrors) HasCode(err error, codes []code.Code) bool {
	return call.Every(err, func(e *connect.Error) bool { return slices.Contains(codes, code.Code(e.Code())) })
}

// New also takes over the Meta of cause, but for the reserved names.
func (connectErrors) New(s *spb.Status, cause error) error {
	err := connect.NewError(connect.Code(s.GetCode()), &causeWithMessage{cause, s.GetMessage()})
	for _, wrapped := range s.GetDetails() {
		detail, _ := connect.NewErrorDetail(wrapped) // never fails for an Any
		err.AddDetail(detail)
	}
	for name, values := range sentMetaOf(cause) {
		if !isReserved(name) {
			err.Meta()[name] = slices.Clone(values)
		}
	}
	return err
}

// A causeWithMessage tells Connect what to send, and still shows outer interceptors the error.
type causeWithMessage struct {
	cause   error
	message string
}

func (e *causeWithMessage) Error() string { return e.message }
func (e *causeWithMessage) Unwrap() error { return e.cause }

// sentMetaOf returns the Meta that Connect sends with a handler's error. That is none for an error from another service.
func sentMetaOf(err error) http.Header {
	own := connectErrorIn(err)
	if own == nil || connect.IsWireError(own) {
		return nil
	}
	return metaOf(own)
}

// metaOf asks a copy, since Meta writes to an error that has none, and calls may share one error.
func metaOf(err *connect.Error) http.Header {
	copied := *err
	return copied.Meta()
}
