//go:build unix

package cli_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"io"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/cmdtest"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/dedupgrpc"
	"github.com/dedup/dedup/middleware/deduphttp"
)

const (
	encrypted       = "done\n  its result or final error is encrypted\n  opening it needs "
	needsKey        = "the application's encryption key in DEDUP_ENCRYPTION_KEY"
	needsAnotherKey = "another encryption key than DEDUP_ENCRYPTION_KEY has"
	orParts         = " or, if the application has none, the request's parts in --part; see dedup inspect --help"
)

// An answered request is named by its parts. The rest is what inspect adds to "done" for it.
type answered struct {
	parts      []string
	text, json string
}

func (a answered) byParts() (args []string) {
	for _, part := range a.parts {
		args = append(args, "--part="+part)
	}
	return args
}

func (a answered) byStoredKey() []string {
	return []string{"--key=" + call.StoredKey("dedup", call.KindDo, dedup.Key(a.parts...))}
}

// post has a handler answer with the status that id names, and with a body of that many bytes.
func post(mode func(http.Handler) http.Handler, id string, size int) {
	r := httptest.NewRequest(http.MethodPost, "/pay", nil)
	r.Header.Set("Idempotency-Key", id)
	mode(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		code, _ := strconv.Atoi(id)
		w.Header().Set("X-Card", "SECRET")
		w.WriteHeader(code)
		_, _ = w.Write(bytes.Repeat([]byte("SECRET"), size/len("SECRET")))
	})).ServeHTTP(httptest.NewRecorder(), r)
}

func asAnn(*http.Request) string { return "ann" }

func answerEachKind(t *testing.T, g *dedup.Guard) []answered {
	post(deduphttp.Idempotency(g, asAnn), "201", 60)
	post(deduphttp.Idempotency(g, asAnn), "402", 60)
	post(deduphttp.Webhook(g, "stripe", func(*http.Request) string { return "evt_1" }), "204", 0)

	once := dedupgrpc.UnaryServerInterceptor(g, func(context.Context) string { return "ann" }, dedupgrpc.FinalCodes(codes.NotFound))
	for id, failure := range map[string]error{"paid": nil, "missing": status.Error(codes.NotFound, "no card"), "declined": dedup.Final("card", io.EOF)} {
		ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("idempotency-key", id))
		_, _ = once(ctx, wrapperspb.String("tea"), &grpc.UnaryServerInfo{FullMethod: "/shop.Orders/Pay"}, func(context.Context, any) (any, error) {
			return wrapperspb.String("SECRET"), failure
		})
	}
	const missing = "rpc error: code = NotFound desc = no card"
	return []answered{
		{[]string{"http", "ann", "POST", "/pay", "201"}, "  HTTP status 201\n", `"http_status":201`},
		{[]string{"http", "ann", "POST", "/pay", "402"}, "  HTTP status 402\n", `"http_status":402`},
		{[]string{"webhook", "stripe", "evt_1"}, "  HTTP status 204\n", `"http_status":204`},
		{[]string{"grpc", "ann", "/shop.Orders/Pay", "paid"}, "  gRPC code OK\n", `"grpc_code":"OK"`},
		{[]string{"grpc", "ann", "/shop.Orders/Pay", "missing"}, "  gRPC code NotFound\n  final \"NotFound\": \"" + missing + "\"\n",
			`"grpc_code":"NotFound","final":{"code":"NotFound","message":"` + missing + `"}`},
		{[]string{"grpc", "ann", "/shop.Orders/Pay", "declined"}, "  gRPC code FailedPrecondition\n  final \"card\": \"EOF\"\n",
			`"grpc_code":"FailedPrecondition","final":{"code":"card","message":"EOF"}`},
	}
}

func inspectWith(t *testing.T, url, encryptionKeys string, args ...string) *cmdtest.Program {
	t.Helper()
	setKeys := func(cmd *exec.Cmd) { cmd.Env = append(cmd.Env, "DEDUP_ENCRYPTION_KEY="+encryptionKeys) }
	return cmdtest.StartWith(t, setKeys, url, append([]string{"inspect"}, args...)...)
}

func TestInspectShowsTheStatusOfARequestThatItsPartsName(t *testing.T) {
	t.Parallel()
	url := "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr
	g := storetest.Open(t, url)
	all := answerEachKind(t, g)
	for _, a := range all {
		inspectWith(t, url, "", a.byParts()...).Want(0, "done\n"+a.text, "")
		inspectWith(t, url, "", append(a.byParts(), "--json")...).Want(0, `{"status":"done",`+a.json+"}\n", "")
	}
	inspectWith(t, url, "", all[0].byStoredKey()...).Want(0, encrypted+needsKey+orParts+"\n", "")
	inspectWith(t, url, "", append(all[0].byStoredKey(), "--json")...).Want(0, `{"status":"done","encrypted":true,"needs":"`+needsKey+orParts+`"}`+"\n", "")

	post(deduphttp.Idempotency(g, asAnn), "200", 2*dedup.MaxResult)
	tooLarge := answered{parts: []string{"http", "ann", "POST", "/pay", "200"}}
	inspectWith(t, url, "", tooLarge.byParts()...).Want(0, "done\n  its response was not kept, and nor was its status\n", "")
	inspectWith(t, url, "", append(tooLarge.byParts(), "--json")...).Want(0, `{"status":"done","no_response":true}`+"\n", "")

	// An application's own result is no response, whatever it looks like.
	must(t, storetest.ErrOf(dedup.Do(t.Context(), g, "own", func(context.Context) ([]byte, error) { return []byte("\x01\x00\xc9\n"), nil })))
	inspectWith(t, url, "", "--key=own").Want(0, "done\n", "")
}

func TestInspectShowsTheStatusWithTheEncryptionKey(t *testing.T) {
	t.Parallel()
	url := "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr
	key := bytes.Repeat([]byte{7}, 32)
	right, wrong := hex.EncodeToString(key), strings.Repeat("ab", 32)
	all := answerEachKind(t, storetest.Open(t, url, dedup.WithEncryption(key)))
	for _, a := range all {
		inspectWith(t, url, wrong+", "+right+"\n", a.byStoredKey()...).Want(0, "done\n"+a.text, "")
	}
	first := all[0]
	inspectWith(t, url, right, first.byParts()...).Want(0, "done\n"+first.text, "")
	inspectWith(t, url, "", first.byParts()...).Want(0, encrypted+needsKey+"\n", "")
	inspectWith(t, url, wrong, first.byParts()...).Want(0, encrypted+needsAnotherKey+"\n", "")
	inspectWith(t, url, wrong, first.byStoredKey()...).Want(0, encrypted+needsAnotherKey+orParts+"\n", "")
	inspectWith(t, url, right+",SECRET", first.byParts()...).Want(64, "", "key 2 in DEDUP_ENCRYPTION_KEY is not 64 hex digits")
	inspectWith(t, url, "abcd", first.byParts()...).Want(64, "", "key 1 in")
}
