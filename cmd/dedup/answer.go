package main

import (
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/seal"
	"github.com/dedup/dedup/middleware/dedupgrpc"
	"github.com/dedup/dedup/middleware/deduphttp"
)

// This file tells what a request or a call was answered, or what it would take to know.

// encryptionVariable has no flag, since other users of the host can read a command's arguments.
const encryptionVariable = "DEDUP_ENCRYPTION_KEY"

const answerHelp = `For a request or a call that is done, it also prints the HTTP status or the gRPC code, but never a body or a header. A response is always encrypted. If the application has WithEncryption, put its key into ` + encryptionVariable + `, in hex, with commas between several. If not, name the request by its parts: neither a stored key nor the idempotency key alone opens it.`

// encryptionOptions returns the option for the keys in the environment, if there are any. Its error shows nothing of them.
func encryptionOptions() ([]dedup.Option, error) {
	text := os.Getenv(encryptionVariable)
	if text == "" {
		return nil, nil
	}
	var keys [][]byte
	for i, digits := range strings.Split(text, ",") {
		key, err := hex.DecodeString(strings.TrimSpace(digits))
		if err != nil || len(key) != seal.KeySize {
			return nil, fmt.Errorf("%w: key %d in %s is not %d hex digits", dedup.ErrInvalid, i+1, encryptionVariable, 2*seal.KeySize)
		}
		keys = append(keys, key)
	}
	return []dedup.Option{dedup.WithEncryption(keys...)}, nil
}

// An answer is what the middleware has stored of a response.
type answer struct {
	HTTPStatus int    `json:"http_status,omitempty"`
	GRPCCode   string `json:"grpc_code,omitempty"`
	NoResponse bool   `json:"no_response,omitempty"`
}

// answerOf is given the results of a Peek. key is empty if only the stored key is known, which does not say who wrote the record.
func answerOf(key string, progress dedup.Progress[[]byte], err error) answer {
	isMiddlewares := startsWithPart(key, "http") || startsWithPart(key, "webhook") || startsWithPart(key, "grpc")
	if progress.Status != dedup.StatusDone || isCutShort(err) || key != "" && !isMiddlewares {
		return answer{}
	}
	if status, ok := deduphttp.StatusOf(progress.Value); ok {
		return answer{HTTPStatus: status}
	}
	if code, ok := dedupgrpc.CodeOf(progress.Value, err); ok {
		return answer{GRPCCode: code.String()}
	}
	isEmpty := errors.Is(err, dedup.ErrNoResult) || err == nil && len(progress.Value) == 0
	return answer{NoResponse: isMiddlewares && isEmpty}
}

func startsWithPart(key, part string) bool { return strings.HasPrefix(key, dedup.Key(part)) }

func (a answer) write(text *strings.Builder) {
	switch {
	case a.HTTPStatus != 0:
		fmt.Fprintln(text, "  HTTP status", a.HTTPStatus)
	case a.GRPCCode != "":
		fmt.Fprintln(text, "  gRPC code", a.GRPCCode)
	case a.NoResponse:
		fmt.Fprintln(text, "  its response was not kept, and nor was its status")
	}
}

// neededToOpen says what would open an encrypted outcome. The record does not tell under which kind of key it is sealed,
// but a call's own key has been tried unless only the stored key is known.
func neededToOpen(isStored bool) string {
	needed := "the application's encryption key in " + encryptionVariable
	if os.Getenv(encryptionVariable) != "" {
		needed = "another encryption key than " + encryptionVariable + " has"
	}
	if isStored {
		needed += " or, if the application has none, the request's parts in --part; see dedup inspect --help"
	}
	return needed
}
