package dedupgrpc_test

import (
	"context"
	"crypto/x509"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	pb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/internal/testnet"
	"github.com/dedup/dedup/middleware/dedupgrpc"
)

func (s *service) retrying(opts ...dedupgrpc.ClientOption) {
	s.conn = s.dial(grpc.WithUnaryInterceptor(dedupgrpc.UnaryClientInterceptor(opts...)))
}

// An answer is what a plain server, with no interceptor, gives to one try.
type answer struct {
	err     error
	trailer []string // pairs of a name and a value
}

var errDown = status.Error(codes.Unavailable, "down")

// A plainServer leaves each try to a function.
type plainServer struct {
	pb.UnimplementedTestServiceServer
	answer func(context.Context) answer
}

func (s *plainServer) EmptyCall(ctx context.Context, _ *pb.Empty) (*pb.Empty, error) {
	given := s.answer(ctx)
	_ = grpc.SetTrailer(ctx, metadata.Pairs(given.trailer...)) // fails only if the client has gone
	return &pb.Empty{}, given.err
}

// dialPlain starts a plain server in memory, and connects to it through intercept.
func dialPlain(t *testing.T, target string, intercept grpc.UnaryClientInterceptor, answer func(context.Context) answer) pb.TestServiceClient {
	listener, server := bufconn.Listen(1<<16), grpc.NewServer()
	pb.RegisterTestServiceServer(server, &plainServer{answer: answer})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient("passthrough:///"+target, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithUnaryInterceptor(intercept),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return listener.DialContext(ctx) }))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return pb.NewTestServiceClient(conn)
}

// playFirst makes a call whose first try gets first, and whose second succeeds. It returns the last code, and when each try came.
func playFirst(t *testing.T, first answer) (code codes.Code, times []time.Duration) {
	synctest.Test(t, func(t *testing.T) {
		keys, began := map[string]bool{}, time.Now()
		client := dialPlain(t, "shop", dedupgrpc.UnaryClientInterceptor(), func(ctx context.Context) answer {
			keys[strings.Join(metadata.ValueFromIncomingContext(ctx, "idempotency-key"), " ")] = true
			times = append(times, time.Since(began))
			if len(times) == 1 {
				return first
			}
			return answer{}
		})
		_, err := client.EmptyCall(t.Context(), &pb.Empty{})
		code = status.Code(err)
		if len(keys) != 1 || keys[""] {
			t.Errorf("the tries have the keys %v", keys)
		}
	})
	return code, times
}

func TestWhatTheClientRetries(t *testing.T) {
	for name, test := range map[string]struct {
		first answer
		want  codes.Code
	}{
		"Unavailable":                {answer{err: errDown}, codes.OK},
		"the handler's own Aborted":  {answer{err: status.Error(codes.Aborted, "conflict")}, codes.Aborted},
		"Internal":                   {answer{err: status.Error(codes.Internal, "broken")}, codes.Internal},
		"an outcome that is unknown": {answer{err: status.Error(codes.Unknown, "it may have run")}, codes.Unknown},
		"a replay":                   {answer{errDown, []string{"idempotent-replayed", "true"}}, codes.Unavailable},
		"a handler that ran":         {answer{errDown, []string{"dedup-ran", "true"}}, codes.Unavailable},
		"one with a pushback":        {answer{errDown, []string{"dedup-ran", "true", "grpc-retry-pushback-ms", "10"}}, codes.Unavailable},
		"one that passes a mark up":  {answer{errDown, []string{"dedup-ran", "resumable", "dedup-ran", "true"}}, codes.Unavailable},
		"a resumable handler":        {answer{errDown, []string{"dedup-ran", "resumable"}}, codes.OK},
	} {
		if got, times := playFirst(t, test.first); got != test.want || times[len(times)-1] > time.Second {
			t.Errorf("after %s: %v, with tries at %v, want %v", name, got, times, test.want)
		}
	}
}

func TestTheClientHeedsAPushback(t *testing.T) {
	const pushback = "grpc-retry-pushback-ms"
	slow, err := status.New(codes.Unavailable, "down").WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(3 * time.Second)})
	must(t, err)
	for name, test := range map[string]struct {
		first   answer
		retries []time.Duration
	}{
		"a wait":                {answer{errDown, []string{pushback, "2500"}}, []time.Duration{2500 * time.Millisecond}},
		"a longer RetryInfo":    {answer{slow.Err(), []string{pushback, "2500"}}, []time.Duration{3 * time.Second}},
		"a shorter RetryInfo":   {answer{slow.Err(), []string{pushback, "4000"}}, []time.Duration{4 * time.Second}},
		"a negative one":        {answer{errDown, []string{pushback, "-1"}}, nil},
		"one that is no number": {answer{errDown, []string{pushback, "soon"}}, nil},
		"two":                   {answer{errDown, []string{pushback, "1", pushback, "1"}}, nil},
		"one that overflows":    {answer{errDown, []string{pushback, "9223372036854775807"}}, nil},
		"one with Internal":     {answer{status.Error(codes.Internal, "broken"), []string{pushback, "1"}}, nil},
	} {
		if _, times := playFirst(t, test.first); !slices.Equal(times[1:], test.retries) {
			t.Errorf("after %s, the tries came at %v", name, times)
		}
	}
}

func TestTheClientDoesNotRetryAnUntrustedCertificate(t *testing.T) {
	server := httptest.NewUnstartedServer(nil)
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	tries := 0
	count := func(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		tries++
		return invoke(ctx, method, req, reply, conn, opts...)
	}
	conn, err := grpc.NewClient("passthrough:///"+server.Listener.Addr().String(), grpc.WithTransportCredentials(credentials.NewClientTLSFromCert(x509.NewCertPool(), "")),
		grpc.WithChainUnaryInterceptor(dedupgrpc.UnaryClientInterceptor(dedupgrpc.RetryFor(3*time.Second)), count))
	must(t, err)
	defer conn.Close()
	_, err = pb.NewTestServiceClient(conn).EmptyCall(t.Context(), &pb.Empty{})
	if status.Code(err) != codes.Unavailable || tries != 1 {
		t.Errorf("after %d tries: %v", tries, err)
	}
}

func TestTheClientLeavesHealthChecksAlone(t *testing.T) {
	calls := 0
	err := dedupgrpc.UnaryClientInterceptor()(t.Context(), "/grpc.health.v1.Health/Check", nil, nil, nil,
		func(context.Context, string, any, any, *grpc.ClientConn, ...grpc.CallOption) error {
			if calls++; calls > 1 {
				return nil
			}
			return status.Error(codes.Unavailable, "down")
		})
	if status.Code(err) != codes.Unavailable {
		t.Errorf("after %d calls: %v", calls, err)
	}
}

func TestTheClientWaitsForACallInFlight(t *testing.T) {
	serve(t, func(s *service) {
		s.work = func(context.Context) error { time.Sleep(20 * time.Second); return nil }
		s.retrying(dedupgrpc.RetryFor(10 * time.Second))
		began := time.Now()
		ctx, cancel := context.WithTimeout(s.as("ann", "k"), time.Second)
		defer cancel()
		s.want(s.call(ctx, 0), "DeadlineExceeded")
		s.want(s.call(s.as("ann", "k"), 0), "Aborted 7s IN_FLIGHT")

		ctx, cancel = context.WithCancel(s.as("ann", "k"))
		time.AfterFunc(time.Second, cancel)
		s.want(s.call(ctx, 0), "Canceled")

		s.retrying()
		if s.want(s.call(s.as("ann", "k"), 0), "run 1 replayed"); time.Since(began) != (1+7+1+14)*time.Second {
			s.Errorf("it took %v", time.Since(began))
		}
		s.want(s.call(s.as("ann"), 0), "run 2")
		s.want(s.call(s.as("ann", ""), 0), "run 3")
	}, dedupgrpc.RetryAfter(7*time.Second))
}

func TestAThousandCallsThroughCutConnections(t *testing.T) {
	const calls = 1000
	s := &service{T: t}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	server := grpc.NewServer(grpc.UnaryInterceptor(dedupgrpc.UnaryServerInterceptor(storetest.Open(t, "memory://"), dedupgrpc.Everyone)))
	pb.RegisterTestServiceServer(server, s)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	proxy := testnet.NewProxy(t, listener.Addr().String())
	cuts := proxy.CutAtRandom(rand.New(rand.NewPCG(1, 2)), 0.05)

	var callers sync.WaitGroup
	var answers sync.Map
	for first := range 50 {
		conn, err := grpc.NewClient("passthrough:///"+proxy.Addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithUnaryInterceptor(dedupgrpc.UnaryClientInterceptor()),
			grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: 10 * time.Millisecond, MaxDelay: 10 * time.Millisecond}, MinConnectTimeout: time.Minute}))
		must(t, err)
		callers.Go(func() {
			defer conn.Close()
			for call := first; call < calls; call += 50 {
				resp, err := pb.NewTestServiceClient(conn).UnaryCall(t.Context(), &pb.SimpleRequest{ResponseSize: int32(call)})
				if _, isAnothers := answers.Swap(resp.GetServerId(), call); err != nil || isAnothers || len(resp.GetPayload().GetBody()) != call {
					t.Errorf("call %d got %q, %v", call, resp.GetServerId(), err)
				}
			}
		})
	}
	callers.Wait()
	if t.Logf("RESULT: %d runs, %d cuts", s.runs.Load(), cuts.Load()); s.runs.Load() != calls || cuts.Load() < 50 {
		t.Fail()
	}
}

func TestARefusalIsLoggedWithItsMethodAndStoredKey(t *testing.T) {
	var log strings.Builder
	store := storetest.OpenStore(t, "memory://")
	intercept := dedupgrpc.UnaryServerInterceptor(storetest.New(t, store), dedupgrpc.Everyone,
		dedupgrpc.Logger(slog.New(slog.NewTextHandler(&log, &slog.HandlerOptions{Level: slog.LevelDebug}))))
	for size := range int32(2) {
		_, _ = intercept(metadata.NewIncomingContext(t.Context(), metadata.Pairs("idempotency-key", "k")), &pb.SimpleRequest{ResponseSize: size + 1},
			&grpc.UnaryServerInfo{FullMethod: "/shop/Pay"}, func(context.Context, any) (any, error) { return &pb.Empty{}, nil })
	}
	_, key, _ := strings.Cut(log.String(), fmt.Sprintf(`DEBUG msg="dedup: refused a call" method=/shop/Pay status=%q key=`, "this idempotency key was used for a different request"))
	if value, err := store.Get(t.Context(), strings.TrimSpace(key)); value == nil {
		t.Errorf("the log has %s, and the store says %v", &log, err)
	}
}
