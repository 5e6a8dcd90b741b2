package dedupconnect

import (
	"maps"
	"net/http"
	"slices"
	"strings"

	"connectrpc.com/connect"

	"github.com/dedup/dedup/middleware/internal/rpc"
)

var (
	keyHeader      = http.CanonicalHeaderKey(rpc.KeyName)
	replayedHeader = http.CanonicalHeaderKey(rpc.ReplayedName)
)

// transportHeaders describe one transfer. A handler has them if it returns the response that it got from another service.
// Connect would not send them again, but dedupgrpc would, and a wrong Content-Length breaks the replay.
var transportHeaders = []string{
	"accept-encoding", "connection", "content-encoding", "content-length", "content-type", "date", "host", "keep-alive",
	"trailer", "transfer-encoding", "user-agent",
	"connect-accept-encoding", "connect-content-encoding", "connect-protocol-version", "connect-timeout-ms",
	"grpc-accept-encoding", "grpc-encoding", "grpc-message", "grpc-status", "grpc-status-details-bin", "grpc-timeout",
}

// fieldsOf returns header in the stored form, without the transportHeaders.
func fieldsOf(header http.Header) rpc.Fields {
	if len(header) == 0 {
		return nil
	}
	fields := make(rpc.Fields, len(header))
	for name, values := range header {
		name = strings.ToLower(name)
		if slices.Contains(transportHeaders, name) {
			continue
		}
		if isBinary(name) {
			values = decodeBinary(values)
		}
		fields[name] = append(fields[name], values...)
	}
	return fields
}

func isBinary(name string) bool { return strings.HasSuffix(name, "-bin") }

// decodeBinary takes a value that is no base64 as it is. One line may have several values, with commas between them.
func decodeBinary(lines []string) (values []string) {
	for _, line := range lines {
		for text := range strings.SplitSeq(line, ",") {
			data, err := connect.DecodeBinaryHeader(strings.TrimSpace(text))
			if err != nil {
				data = []byte(text)
			}
			values = append(values, string(data))
		}
	}
	return values
}

// addFields is the reverse of fieldsOf.
func addFields(header http.Header, fields rpc.Fields) {
	for name, values := range fields {
		for _, value := range values {
			if isBinary(name) {
				value = connect.EncodeBinaryHeader([]byte(value))
			}
			header.Add(name, value)
		}
	}
}

// addedTo returns the values of after that before lacked. If a name's values were replaced, all of the new ones count.
func addedTo(before, after http.Header) http.Header {
	if len(before) == 0 {
		return after
	}
	added := http.Header{}
	for name, values := range after {
		kept := len(before[name])
		if kept <= len(values) && slices.Equal(values[:kept], before[name]) {
			values = values[kept:]
		}
		added[name] = values
	}
	return added
}

func isReserved(name string) bool { return rpc.IsReserved(strings.ToLower(name)) }

func hasReserved(header http.Header) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(header)), isReserved)
}

// dropReserved does not write to a header that has no such name, so calls may share one.
func dropReserved(header http.Header) {
	maps.DeleteFunc(header, func(name string, _ []string) bool { return isReserved(name) })
}
