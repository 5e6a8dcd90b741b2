package connect_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/dedup/dedup"
	_ "github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/dedupconnect"
	"github.com/dedup/dedup/middleware/dedupgrpc"
)

func TestMain(m *testing.M) { storetest.Main(m) }

var must = storetest.Must

const procedure = pb.TestService_UnaryCall_FullMethodName

// An ending is how a handler ends. A request names it by its ResponseSize.
type ending int32

const (
	withResponse ending = iota
	withFinalCode
	withPlainFinal
	withOutage
)

var (
	errPlainFinal = dedup.Final("card", errors.New("no card"))
	funds         = &errdetails.ErrorInfo{Reason: "FUNDS"}
)

// A service is the same method twice, on grpc-go and on Connect, over one Guard.
type service struct {
	pb.UnimplementedTestServiceServer
	guard                 *dedup.Guard
	grpcAddr, connectAddr string
	runs                  atomic.Int64
}

func (s *service) UnaryCall(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	s.runs.Add(1)
	_ = grpc.SetHeader(ctx, metadata.Pairs("x-a", "1", "x-a", "2", "x-b-bin", "\x00\xff"))
	_ = grpc.SetTrailer(ctx, metadata.Pairs("x-t-bin", "\xfe"))
	switch ending(req.GetResponseSize()) {
	case withFinalCode:
		detailed, _ := status.New(codes.NotFound, "no funds").WithDetails(funds)
		return nil, detailed.Err()
	case withPlainFinal:
		return nil, errPlainFinal
	case withOutage:
		return nil, status.Error(codes.Unavailable, "later")
	default:
		return &pb.SimpleResponse{Username: "ann"}, nil
	}
}

func (s *service) onConnect(ctx context.Context, req *pb.SimpleRequest) (*pb.SimpleResponse, error) {
	s.runs.Add(1)
	info, _ := connect.CallInfoForHandlerContext(ctx)
	info.ResponseHeader()["X-A"] = []string{"1", "2"}
	info.ResponseHeader().Set("X-B-Bin", connect.EncodeBinaryHeader([]byte("\x00\xff")))
	info.ResponseHeader().Set("Content-Length", "1") // as from a handler that passes on another service's response
	info.ResponseTrailer().Set("X-T-Bin", "/g==")    // with the padding that a client must accept
	switch ending(req.GetResponseSize()) {
	case withFinalCode:
		err := connect.NewError(connect.CodeNotFound, errors.New("no funds"))
		detail, _ := connect.NewErrorDetail(funds)
		err.AddDetail(detail)
		return nil, err
	case withPlainFinal:
		return nil, errPlainFinal
	case withOutage:
		return nil, connect.NewError(connect.CodeUnavailable, errors.New("later"))
	default:
		return &pb.SimpleResponse{Username: "ann"}, nil
	}
}

func newService(t *testing.T) *service {
	s := &service{guard: storetest.Open(t, "memory://")}
	ann := func(context.Context) string { return "ann" }

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	grpcServer := grpc.NewServer(grpc.UnaryInterceptor(dedupgrpc.UnaryServerInterceptor(s.guard, ann, dedupgrpc.FinalCodes(codes.NotFound))))
	pb.RegisterTestServiceServer(grpcServer, s)
	go func() { _ = grpcServer.Serve(listener) }()
	t.Cleanup(grpcServer.Stop)
	s.grpcAddr = listener.Addr().String()

	once := dedupconnect.NewInterceptor(s.guard, ann, dedupconnect.FinalCodes(connect.CodeNotFound))
	connectServer := httptest.NewUnstartedServer(connect.NewUnaryHandlerSimple(procedure, s.onConnect, connect.WithInterceptors(once)))
	connectServer.Config.Protocols = new(http.Protocols)
	connectServer.Config.Protocols.SetHTTP1(true)
	connectServer.Config.Protocols.SetUnencryptedHTTP2(true)
	connectServer.Start()
	t.Cleanup(connectServer.Close)
	s.connectAddr = connectServer.Listener.Addr().String()
	return s
}

// A route is a client and the server that it calls. It returns the answer in words.
type route func(t *testing.T, s *service, key string, end ending) string

const host = "shop.test"

func inWords(answer string, header, trailer metadata.MD) string {
	return fmt.Sprintf("%s, %q %q %q, replayed %t", answer, header["x-a"], header["x-b-bin"], trailer["x-t-bin"], len(header["idempotent-replayed"]) > 0)
}

func byGRPCGo(addr func(*service) string) route {
	return func(t *testing.T, s *service, key string, end ending) string {
		conn, err := grpc.NewClient("passthrough:///"+addr(s), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithAuthority(host),
			grpc.WithUnaryInterceptor(dedupgrpc.UnaryClientInterceptor()))
		must(t, err)
		defer conn.Close()
		var header, trailer metadata.MD
		ctx := metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", key)
		resp, err := pb.NewTestServiceClient(conn).UnaryCall(ctx, &pb.SimpleRequest{ResponseSize: int32(end)}, grpc.Header(&header), grpc.Trailer(&trailer))
		if len(header["content-length"]) > 0 && err == nil {
			t.Errorf("the header is %v", header)
		}
		answer := resp.GetUsername()
		if failure := status.Convert(err); err != nil {
			answer = fmt.Sprint(uint32(failure.Code()), " ", failure.Message())
			for _, detail := range failure.Details() {
				answer += " " + detail.(*errdetails.ErrorInfo).GetReason()
			}
		}
		return inWords(answer, header, trailer)
	}
}

func byConnect(addr func(*service) string, opts ...connect.ClientOption) route {
	return func(t *testing.T, s *service, key string, end ending) string {
		transport := &http.Transport{Protocols: new(http.Protocols)}
		transport.Protocols.SetUnencryptedHTTP2(true)
		defer transport.CloseIdleConnections()
		client := connect.NewClient[pb.SimpleRequest, pb.SimpleResponse](&http.Client{Transport: transport}, "http://"+addr(s)+procedure,
			connect.WithClientOptions(opts...), connect.WithInterceptors(dedupconnect.NewClientInterceptor()))
		ctx, info := connect.NewClientContext(t.Context())
		info.RequestHeader().Set("Idempotency-Key", key)
		info.RequestHeader().Set("Host", host)
		resp, err := client.CallUnary(ctx, connect.NewRequest(&pb.SimpleRequest{ResponseSize: int32(end)}))
		var answer string
		if failure, ok := errors.AsType[*connect.Error](err); ok {
			answer = fmt.Sprint(uint32(failure.Code()), " ", failure.Message())
			for _, detail := range failure.Details() {
				value, _ := detail.Value()
				answer += " " + value.(*errdetails.ErrorInfo).GetReason()
			}
		} else {
			answer = resp.Msg.GetUsername()
		}
		return inWords(answer, metadataOf(t, info.ResponseHeader()), metadataOf(t, info.ResponseTrailer()))
	}
}

func metadataOf(t *testing.T, header http.Header) metadata.MD {
	md := metadata.MD{}
	for name, values := range header {
		for _, value := range values {
			if strings.HasSuffix(name, "-Bin") {
				data, err := connect.DecodeBinaryHeader(value)
				must(t, err)
				value = string(data)
			}
			md.Append(name, value)
		}
	}
	return md
}

func toGRPCGo(s *service) string  { return s.grpcAddr }
func toConnect(s *service) string { return s.connectAddr }

var routes = map[string]route{
	"grpc-go to grpc-go":  byGRPCGo(toGRPCGo),
	"gRPC to grpc-go":     byConnect(toGRPCGo, connect.WithGRPC()),
	"grpc-go to Connect":  byGRPCGo(toConnect),
	"Connect to Connect":  byConnect(toConnect),
	"JSON to Connect":     byConnect(toConnect, connect.WithProtoJSON()),
	"gRPC-Web to Connect": byConnect(toConnect, connect.WithGRPCWeb()),
}

const theMetadata = `, ["1" "2"] ["\x00\xff"] ["\xfe"], replayed `

var answers = map[ending]string{withResponse: "ann", withFinalCode: "5 no funds FUNDS", withPlainFinal: "9 no card FINAL"}

func TestEachInterceptorReplaysWhatTheOtherHasRecorded(t *testing.T) {
	s := newService(t)
	for firstName, first := range routes {
		for end, answer := range answers {
			key := fmt.Sprint(firstName, end)
			if got := first(t, s, key, end); got != answer+theMetadata+"false" {
				t.Errorf("%s got %s", firstName, got)
			}
			for retryName, retry := range routes {
				if got := retry(t, s, key, end); got != answer+theMetadata+"true" {
					t.Errorf("after %s, %s got %s", firstName, retryName, got)
				}
			}
		}
	}
	if want := len(routes) * len(answers); s.runs.Load() != int64(want) {
		t.Errorf("%d runs, want %d", s.runs.Load(), want)
	}
}

// The golden records of dedupgrpc thereby hold for dedupconnect.
func TestBothStoreTheSameBytes(t *testing.T) {
	s := newService(t)
	stored := func(name string, end ending) string {
		key := fmt.Sprint(name, end)
		routes[name](t, s, key, end)
		p, err := dedup.Peek[[]byte](t.Context(), s.guard, dedup.Key("grpc", "ann", procedure, key))
		if detailed, ok := errors.AsType[*call.Detailed](err); ok {
			final, _ := dedup.AsFinal(err)
			return fmt.Sprintf("%s %q", final.Code, detailed.Detail)
		}
		must(t, err)
		return fmt.Sprintf("%q", p.Value)
	}
	for end := range answers {
		want := stored("grpc-go to grpc-go", end)
		for _, name := range []string{"grpc-go to Connect", "JSON to Connect"} {
			if got := stored(name, end); got != want || !strings.Contains(got, "x-t-bin") {
				t.Errorf("%s stored %s, want %s", name, got, want)
			}
		}
	}
}

func TestNoClientResendsAFailureOfEitherHandler(t *testing.T) {
	for name, route := range routes {
		s := newService(t)
		if got := route(t, s, "k", withOutage); !strings.HasPrefix(got, "14 later") || s.runs.Load() != 1 {
			t.Errorf("%s got %s, after %d runs", name, got, s.runs.Load())
		}
	}
}
