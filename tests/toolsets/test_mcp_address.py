from onceward.toolsets.mcp_address import address_of


def test_keys_in_a_command_are_hidden_and_paths_are_not():
    command = [
        "server",
        "--api-key",
        "k" * 9,
        f"--token={'t' * 9}",
        "pg://me:p4ssw0rd!@db",
        "/srv/data",
    ]
    echoed = address_of(command, None, None, None, "").redact(" ".join(command))
    assert echoed == "server --api-key [api-key] --token=[token] pg://me:[password]@db /srv/data"
