package dedupconnect_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/dedupconnect"
)

func TestMain(m *testing.M) {
	if err := protoregistry.GlobalFiles.RegisterFile(fileOf(shopSchema)); err != nil {
		log.Panic(err)
	}
	storetest.Main(m)
}

const (
	place  = "/test.Shop/Place"
	cancel = "/test.Shop/Cancel"
	look   = "/test.Shop/Look"

	shopSchema = `name: "shop.proto" package: "test" dependency: ["google/protobuf/struct.proto", "google/protobuf/wrappers.proto"]
	service { name: "Shop"
		method { name: "Place" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" }
		method { name: "Cancel" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" }
		method { name: "Look" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" options { idempotency_level: NO_SIDE_EFFECTS } }
		method { name: "Watch" input_type: ".google.protobuf.Struct" output_type: ".google.protobuf.StringValue" server_streaming: true }
	}`
)

func fileOf(schema string) protoreflect.FileDescriptor {
	var described descriptorpb.FileDescriptorProto
	parseErr := prototext.Unmarshal([]byte(schema), &described)
	file, err := protodesc.NewFile(&described, protoregistry.GlobalFiles)
	if parseErr != nil || err != nil {
		log.Panic(parseErr, err)
	}
	return file
}

type (
	request  = connect.Request[structpb.Struct]
	response = connect.Response[wrapperspb.StringValue]
)

var must = storetest.Must

// A wire is one way for a client to speak.
type wire struct {
	name    string
	isHTTP1 bool
	options []connect.ClientOption
}

var wires = []wire{
	{"Connect", false, nil},
	{"Connect, JSON", false, []connect.ClientOption{connect.WithProtoJSON()}},
	{"Connect, HTTP 1.1, gzip", true, []connect.ClientOption{connect.WithSendGzip()}},
	{"gRPC", false, []connect.ClientOption{connect.WithGRPC()}},
	{"gRPC, JSON", false, []connect.ClientOption{connect.WithGRPC(), connect.WithProtoJSON()}},
	{"gRPC-Web", false, []connect.ClientOption{connect.WithGRPCWeb()}},
	{"gRPC-Web, HTTP 1.1, JSON", true, []connect.ClientOption{connect.WithGRPCWeb(), connect.WithProtoJSON()}},
}

// A shop is a server, and a client of it. A test sets what it needs, and then calls start.
type shop struct {
	*testing.T
	wire  wire
	guard *dedup.Guard

	work          func(context.Context, *response) error // what the handler does; may be nil
	outer         []connect.HandlerOption
	clientOptions []connect.ClientOption

	url  string
	http *http.Client
	runs atomic.Int64
}

func newShop(t *testing.T) *shop {
	return &shop{T: t, wire: wires[0], guard: storetest.Open(t, "memory://")}
}

func onEachWire(t *testing.T, test func(s *shop)) {
	for _, w := range wires {
		t.Run(w.name, func(t *testing.T) {
			t.Parallel()
			s := newShop(t)
			s.wire = w
			test(s)
		})
	}
}

// user is "ann", unless the request names another or none.
func user(ctx context.Context) string {
	info, _ := connect.CallInfoForHandlerContext(ctx)
	if names := info.RequestHeader()["User"]; names != nil {
		return names[0]
	}
	return "ann"
}

func (s *shop) start(opts ...dedupconnect.Option) {
	opts = append([]dedupconnect.Option{dedupconnect.Logger(slog.New(slog.DiscardHandler))}, opts...)
	s.startWith(dedupconnect.NewInterceptor(s.guard, user, opts...))
}

func (s *shop) startWith(interceptors ...connect.Interceptor) {
	mux := http.NewServeMux()
	for _, procedure := range []string{place, cancel, look} {
		mux.Handle(procedure, connect.NewUnaryHandler(procedure, s.handle, connect.WithHandlerOptions(s.outer...), connect.WithInterceptors(interceptors...)))
	}
	s.listen(mux)
}

func (s *shop) listen(handler http.Handler) {
	server := httptest.NewUnstartedServer(handler)
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(s.wire.isHTTP1)
	server.Config.Protocols.SetUnencryptedHTTP2(!s.wire.isHTTP1)
	server.Start()
	s.url = server.URL
	s.http = &http.Client{Transport: &http.Transport{Protocols: server.Config.Protocols}}
	s.Cleanup(server.Close)
	s.Cleanup(s.http.CloseIdleConnections)
}

func (s *shop) handle(ctx context.Context, _ *request) (*response, error) {
	resp := connect.NewResponse(wrapperspb.String(fmt.Sprint("run ", s.runs.Add(1))))
	if s.work == nil {
		return resp, nil
	}
	if err := s.work(ctx, resp); err != nil {
		return nil, err
	}
	return resp, nil
}

func (s *shop) client(procedure string) *connect.Client[structpb.Struct, wrapperspb.StringValue] {
	return connect.NewClient[structpb.Struct, wrapperspb.StringValue](s.http, s.url+procedure, slices.Concat(s.wire.options, s.clientOptions)...)
}

// order returns a request with a map, and with headers from pairs of a name and a value.
func order(pairs ...string) *request {
	items, _ := structpb.NewStruct(map[string]any{"tea": 1, "milk": 2, "cups": 3, "spoons": 4})
	req := connect.NewRequest(items)
	for pair := range slices.Chunk(pairs, 2) {
		req.Header().Add(pair[0], pair[1])
	}
	return req
}

func keyed(key string, pairs ...string) *request {
	return order(append(pairs, "Idempotency-Key", key)...)
}

func (s *shop) call(req *request) string { return s.callTo(place, req) }

func (s *shop) callTo(procedure string, req *request) string {
	return inWords(s.client(procedure).CallUnary(s.Context(), req))
}

func (s *shop) errorOf(req *request) *connect.Error {
	s.Helper()
	resp, err := s.client(place).CallUnary(s.Context(), req)
	failure, ok := errors.AsType[*connect.Error](err)
	if !ok {
		s.Fatalf("the call got %v, %v", resp, err)
	}
	return failure
}

// inWords returns a response's text, or an error's code and the reason in its ErrorInfo. It adds "again" to a replay.
func inWords(resp *response, err error) string {
	var words []string
	var header http.Header
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		words, header = []string{failure.Code().String()}, failure.Meta()
		for _, detail := range failure.Details() {
			value, _ := detail.Value()
			if info, ok := value.(*errdetails.ErrorInfo); ok {
				words = append(words, info.GetReason())
			}
		}
	} else {
		words, header = []string{resp.Msg.GetValue()}, resp.Header()
	}
	if header.Get("Idempotent-Replayed") == "true" {
		words = append(words, "again")
	}
	return strings.Join(words, " ")
}

// own prints the metadata that tests and the interceptor set, without that of the protocols.
func own(header http.Header) string {
	header = maps.Clone(header)
	maps.DeleteFunc(header, func(name string, _ []string) bool {
		return !strings.HasPrefix(name, "X-") && !slices.Contains([]string{"Set-Cookie", "Dedup-Ran", "Grpc-Retry-Pushback-Ms"}, name)
	})
	return fmt.Sprint(map[string][]string(header))
}

func (s *shop) want(got, want string) {
	s.Helper()
	if got != want {
		s.Errorf("got %q, want %q", got, want)
	}
}

func failure(code connect.Code) *connect.Error { return connect.NewError(code, errors.New("no")) }

// around makes an interceptor of a function.
func around(f func(context.Context, connect.AnyRequest, connect.UnaryFunc) (connect.AnyResponse, error)) connect.Interceptor {
	return connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			return f(ctx, req, next)
		}
	})
}

var recovery = connect.WithRecover(func(context.Context, connect.Spec, http.Header, any) error { return failure(connect.CodeUnavailable) })
