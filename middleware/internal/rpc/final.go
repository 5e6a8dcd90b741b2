package rpc

import (
	"errors"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	spb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/call"
)

// A final error's status is stored beside it, as this version byte and a google.rpc.Status.
// The status of a call also has the handler's metadata. The status of a step has none.
const statusVersion = 1

// isFinalError reports whether err is one that the Guard records and replays.
func isFinalError(err error) bool {
	_, ok := dedup.AsFinal(err)
	return ok
}

// markFinal applies FinalCodes to a handler's error, which may be nil.
func (s *Server) markFinal(err error) error {
	if isFinalError(err) || !s.framework.Errors.HasCode(err, s.finalCodes) {
		return err
	}
	status, _ := s.framework.Errors.StatusIn(err)
	return dedup.Final(codeNames[status.GetCode()], err)
}

// codeNames are grpc-go's, by number. They are part of the stored format.
var codeNames = [...]string{
	"OK", "Canceled", "Unknown", "InvalidArgument", "DeadlineExceeded", "NotFound", "AlreadyExists", "PermissionDenied", "ResourceExhausted",
	"FailedPrecondition", "Aborted", "OutOfRange", "Unimplemented", "Internal", "Unavailable", "DataLoss", "Unauthenticated",
}

// withFinalStatus gives a final error its status. It returns any other error as it is.
func (f *Framework) withFinalStatus(err error) error {
	if !isFinalError(err) {
		return err
	}
	return f.Errors.New(f.finalStatus(err), err)
}

// finalStatus returns the status that the first call and each retry get alike for a final error.
func (f *Framework) finalStatus(err error) *spb.Status {
	if s := f.statusIn(err); s != nil {
		return s
	}
	final, _ := dedup.AsFinal(err)
	info := &errdetails.ErrorInfo{Domain: refusalDomain, Reason: "FINAL", Metadata: map[string]string{"code": validText(final.Code)}}
	return newStatus(code.Code_FAILED_PRECONDITION, validText(final.Message), info)
}

// A finalWithMetadata brings the handler's metadata to the statusEncoder. The metadata travels in the error because the encoder
// also gets the final errors of steps and of nested calls. Their records are not sealed, and must not hold it.
type finalWithMetadata struct {
	error
	metadata Metadata
}

func (e finalWithMetadata) Unwrap() error { return e.error }

// statusIn returns the status that a final error has or was stored with, or nil.
func (f *Framework) statusIn(err error) *spb.Status {
	s, isOwn := f.Errors.StatusIn(err)
	if replay, ok := errors.AsType[*call.Detailed](err); ok && !isOwn {
		s, _ = decodeStatus(replay.Detail)
		if err == error(replay) { //nolint:errorlint // the question is whether it is wrapped
			return s
		}
	}
	if code.Code(s.GetCode()) == code.Code_OK { // also if s is nil
		return nil
	}
	s.Message = validText(f.Errors.MessageOf(err, s))
	return s
}

// validText is for a protocol buffer's string, which must be UTF-8.
func validText(text string) string { return strings.ToValidUTF8(text, "\uFFFD") }

// A statusEncoder has the Guard store a status beside each final error.
type statusEncoder struct{ framework *Framework }

// Detail implements [call.Detailer].
func (e statusEncoder) Detail(err error) []byte {
	s := e.framework.statusIn(err)
	var md Metadata
	if final, ok := errors.AsType[finalWithMetadata](err); ok {
		s = e.framework.finalStatus(final.error) // metadata needs a status to be stored in
		md = final.metadata
	}
	if s == nil {
		return nil
	}
	s.ProtoReflect().SetUnknown(nil) // unknown fields from another service would be read back as metadata
	data, err := proto.MarshalOptions{}.MarshalAppend([]byte{statusVersion}, s)
	if err != nil {
		return nil
	}
	return md.appendTo(data)
}

func decodeStatus(data []byte) (*spb.Status, Metadata) {
	var p spb.Status
	if data[0] != statusVersion {
		return nil, Metadata{}
	}
	if err := proto.Unmarshal(data[1:], &p); err != nil {
		return nil, Metadata{}
	}
	md := decodeMetadata(p.ProtoReflect().GetUnknown())
	p.ProtoReflect().SetUnknown(nil)
	return &p, md
}

// storedMetadataOf returns the metadata that a replayed final error was stored with.
func storedMetadataOf(err error) (md Metadata) {
	if replay, ok := errors.AsType[*call.Detailed](err); ok {
		_, md = decodeStatus(replay.Detail)
	}
	return md
}
