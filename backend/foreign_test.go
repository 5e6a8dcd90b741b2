package backend_test

import (
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/dedup/dedup/backend"
)

func TestAnotherClientsFormIsAnsweredWithOurs(t *testing.T) {
	const mysql = "write mysql://user:password@host:3306/database"
	for raw, advice := range map[string]string{
		"app:SECRET@tcp(SECRET:3306)/db?parseTime=true": mysql,
		"mysql://app:SECRET@tcp(db:3306)/db":            mysql,
		"mysql://app:SE/CRET#?@tcp(db)/db":              mysql,
		"mysql://tcp(db:3306)/db":                       mysql,
		"app:SECRET@unix(/run/mysqld.sock)/db":          mysql,
		"jdbc:mysql://db/shop?user=app&password=SECRET": mysql,
		"jdbc:mariadb://db/shop?password=SECRET":        mysql,
		"JDBC:postgresql://db/shop?password=SECRET":     "write postgres://",
		"r2dbc:pool:postgresql://app:SECRET@db/shop":    "write postgres://",
		"postgresql+psycopg2://app:SECRET@db/shop":      "write postgres://",
		"postgis://app:SECRET@db/shop":                  "write postgres://",
		"postgresql+ssl://app:SECRET@db/shop":           "sslmode=verify-full",
		"mariadb+ssl://app:SECRET@db/shop":              "write mysql+tls://",
		"jdbc:mysql://db/shop?useSSL=true":              "tls=true",
		"jdbc:postgresql://db/shop?ssl=true":            "sslmode=verify-full",
		"mysql+pymysql://app:SECRET@db/shop":            "write mysql://",
		"mariadb+mariadbconnector://app:SECRET@db/shop": "write mysql://",
		"mysql2://app:SECRET@db/shop":                   "write mysql://",
		"redis-sentinel://:SECRET@a:26379":              "write redis+sentinel://",
		"mysql+tls://app:SECRET@db/shop":                `backend/mysql"`,
		"app:SECRET@/db":                                mysql,
		"host=db user=app password=SECRET":              "write postgres://",
		"http://a:2379,http://b:2379":                   "etcd://host1:2379,host2:2379",
		"https://app:SECRET@a:2379":                     "etcd+tls://",
		"a:2181,b:2181/kafka":                           "write zk://",
	} {
		_, err := backend.Open(t.Context(), raw)
		if !errors.Is(err, backend.ErrInvalid) || !strings.Contains(err.Error(), advice) || strings.Contains(err.Error(), "CRET") {
			t.Errorf("Open(%q) = %v; want ErrInvalid with %q", raw, err, advice)
		}
	}
	if u, err := backend.ParseURL("mysql://app:a@tcp(b@db"); err != nil || u.Password != "a@tcp(b" {
		t.Errorf("with a password that looks like a DSN: %+v, %v", u, err)
	}
}

func TestOnlyPostgreSQLTakesASocketAsItsHost(t *testing.T) {
	u, err := backend.ParseURL("postgres://%2Fcloudsql%2Fp%3Ar:i,%2ftmp:5433,db/shop")
	if err != nil {
		t.Fatal(err)
	}
	if got, _ := u.Addrs(5432); !slices.Equal(got, []string{"[/cloudsql/p:r:i]:5432", "[/tmp]:5433", "db:5432"}) {
		t.Errorf("Addrs = %q", got)
	}
	for _, raw := range []string{"redis://%2Ftmp", "postgres://%2Ftmp:0", "postgres://%2Ftmp%zz", "postgres://%2Fa%2Cb", "postgres://%2Fa]"} {
		if _, err := backend.ParseURL(raw); !errors.Is(err, backend.ErrInvalid) {
			t.Errorf("ParseURL(%q) = %v", raw, err)
		}
	}
}

func TestAURLMayComeAsAnEnvFileLeavesIt(t *testing.T) {
	const clean = `mysql://app:it's@db/shop?ssl={"rejectUnauthorized":true}`
	want, err := backend.ParseURL(clean)
	if err != nil {
		t.Fatal(err)
	}
	for _, raw := range []string{`"` + clean + `"`, "'" + clean + "'\r\n", "\ufeff" + clean, "\ufeff \"" + clean + " \""} {
		if got, err := backend.ParseURL(raw); !reflect.DeepEqual(got, want) {
			t.Errorf("ParseURL(%q) = %+v, %v", raw, got, err)
		}
	}
	for raw, cause := range map[string]string{`""`: "it is empty", `"`: "must start with a scheme", `"redis://a'`: "must start with a scheme"} {
		if _, err := backend.ParseURL(raw); !errors.Is(err, backend.ErrInvalid) || !strings.Contains(err.Error(), cause) {
			t.Errorf("ParseURL(%q) = %v", raw, err)
		}
	}
	if u, err := backend.ParseURL(`postgres://db?password=x"`); err != nil || u.Params["password"] != `x"` {
		t.Errorf("a quote at the end alone has gone: %+v, %v", u, err)
	}
}
