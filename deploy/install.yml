# Installs or updates every node and shaper, and starts them. Running it again changes only what differs.
# Time zero is stored in the file `start` in this directory. Remove that file to begin a new run.
- name: Install dtnd
  hosts: nodes
  become: true
  gather_facts: false
  any_errors_fatal: true
  force_handlers: true
  vars:
    dtnd_lead: 60  # seconds from the end of the installation to a new time zero
    dtnd_units: {dtnd-shaper: "{{ dtnd_shaped | bool }}", dtnd-node: "{{ dtnd_daemon | bool }}"}
    dtnd_start: "{{ lookup('ansible.builtin.file', playbook_dir ~ '/start') }}"
    dtnd_stores: runuser -u dtnd -- /opt/dtnd/venv/bin/python -P -m dtnd.testbed.deploy.stores
    dtnd_hosts: "{{ ansible_play_hosts | map('extract', hostvars) | list }}"
  tasks:
    - name: Gather the host's facts
      ansible.builtin.setup: {gather_subset: [min]}

    - name: Check the host's operating system
      ansible.builtin.assert:
        quiet: true
        that:
          - ansible_facts.pkg_mgr == 'apt' and ansible_facts.service_mgr == 'systemd'
          - ansible_facts.python.version_info[:2] | list >= [3, 11]
          - ansible_facts.userspace_bits == '64'
        fail_msg: dtnd needs 64-bit Raspberry Pi OS or Debian, 12 or newer, or Ubuntu 24.04 or newer.

    - name: Check for the system packages
      ansible.builtin.shell: command -v tc && test -e /etc/protocols && python3 -c 'import ensurepip'
      register: dtnd_packages
      changed_when: false
      failed_when: false

    - name: Install the system packages
      ansible.builtin.apt:
        {name: [iproute2, netbase, python3-venv], update_cache: true, install_recommends: false}
      when: dtnd_packages.rc != 0

    - name: Add the users
      ansible.builtin.user:
        {name: "{{ item }}", system: true, home: /nonexistent, create_home: false, shell: /usr/sbin/nologin}
      loop: [dtnd, dtnd-shaper]

    - name: Copy the software
      ansible.builtin.copy: {src: "{{ item }}", dest: /opt/dtnd/, mode: "0644", directory_mode: "0755"}
      loop: [install.sh, requirements.txt, dtnd.tar, scenario.toml]

    # Each checksum is written last, so that an interrupted installation is repeated.
    - name: Install the software
      ansible.builtin.shell:
        chdir: /opt/dtnd
        cmd: |
          set -e
          sha256sum --check --status source.sums 2>/dev/null && exit
          systemctl stop dtnd-node dtnd-shaper 2>/dev/null || true
          if ! sha256sum --check --status libraries.sums 2>/dev/null; then
              sh install.sh
              sha256sum install.sh requirements.txt /usr/bin/python3 >libraries.sums
          fi
          rm -rf lib && mkdir lib && tar -xf dtnd.tar -C lib
          sh install.sh finish
          sha256sum install.sh requirements.txt /usr/bin/python3 dtnd.tar >source.sums
          echo installed
      register: dtnd_software
      changed_when: "'installed' in dtnd_software.stdout_lines"

    - name: Compare the scenario and time zero with those installed
      ansible.builtin.shell: |
        [ -f /etc/dtnd/environment ] || exit 0
        grep -qxF {{ ('DTND_START=' ~ dtnd_chosen_start) | quote }} /etc/dtnd/environment || echo start
        cmp -s /opt/dtnd/scenario.toml /etc/dtnd/scenario.toml || echo scenario
      vars:
        dtnd_chosen_start: "{{ lookup('ansible.builtin.file', playbook_dir ~ '/start', errors='ignore') }}"
      register: dtnd_changes
      changed_when: false

    # All nodes stop first, so that no bundle is forwarded or submitted during the check.
    - name: Check that stored bundles will reach their destinations
      when: dtnd_hosts | selectattr('dtnd_changes.stdout') | list | length > 0
      block:
        - name: Stop the node and read its store's inventory
          ansible.builtin.shell: |
            set -e
            [ -d /var/lib/dtnd ] && [ -f /etc/dtnd/environment ] || exit 0
            systemctl stop dtnd-node
            {{ dtnd_stores }} survey /etc/dtnd/scenario.toml /var/lib/dtnd
          register: dtnd_inventory

        - name: Check the inventories against the scenario
          ansible.builtin.command:
            cmd: "{{ dtnd_stores }} check /opt/dtnd/scenario.toml"
            stdin: >-
              {{ dict(dtnd_hosts | map(attribute='dtnd_node') | map('string')
                 | zip(dtnd_hosts | map(attribute='dtnd_inventory.stdout'))) | to_json }}
          register: dtnd_check
          run_once: true
          changed_when: false
          failed_when: false

        - name: Resume the installed scenario
          ansible.builtin.shell: |
            for unit in dtnd-shaper dtnd-node; do
                if systemctl is-enabled --quiet $unit; then systemctl start $unit; fi
            done
          when: dtnd_check.rc != 0

        - name: Reject the scenario
          ansible.builtin.fail: {msg: "{{ dtnd_check.stderr }}"}
          run_once: true
          when: dtnd_check.rc != 0

    - name: Copy the units, the scenario and the kernel settings
      ansible.builtin.copy:
        {src: "{{ item | basename }}", dest: "{{ item | dirname }}/", mode: "0644", directory_mode: "0755"}
      loop:
        - /etc/systemd/system/dtnd-node.service
        - /etc/systemd/system/dtnd-shaper.service
        - /etc/dtnd/scenario.toml
        - /etc/modules-load.d/dtnd-tcp.conf
        - /etc/sysctl.d/60-dtnd.conf
      notify: Stop the services and reload the configuration

    - name: Create the key directory
      ansible.builtin.file: {path: /etc/dtnd/keys, state: directory, owner: dtnd, group: root, mode: "0700"}

    - name: Copy this node's keys
      ansible.builtin.copy:
        src: "{{ playbook_dir }}/keys/{{ inventory_hostname }}/"
        dest: /etc/dtnd/keys/
        owner: dtnd
        mode: "0600"
        directory_mode: "0700"
      diff: false
      when: dtnd_daemon | bool
      notify: Stop the services and reload the configuration

    - name: Choose time zero, unless it is set
      ansible.builtin.copy:
        dest: "{{ playbook_dir }}/start"
        content: "{{ now().timestamp() | int + dtnd_lead | int }}\n"
        force: false
        mode: "0644"
      delegate_to: localhost
      become: false
      run_once: true

    - name: Begin a new run in the store
      ansible.builtin.command: >-
        {{ dtnd_stores }} begin /etc/dtnd/scenario.toml /var/lib/dtnd
        {{ dtnd_node | quote }} {{ dtnd_start | quote }}
      when: "'start' in dtnd_changes.stdout_lines and dtnd_inventory.stdout not in ('', 'null')"

    - name: Write the node's name and time zero
      ansible.builtin.copy:
        dest: /etc/dtnd/environment
        content: |
          DTND_NODE={{ dtnd_node }}
          DTND_START={{ dtnd_start }}
          DTND_SSH_PORT={{ ansible_port | default(22, true) }}
        mode: "0644"
      notify: Stop the services and reload the configuration

    - name: Apply the changes
      ansible.builtin.meta: flush_handlers

    - name: Start the shaper and the node
      ansible.builtin.systemd:
        name: "{{ item.key }}"
        enabled: "{{ item.value }}"
        state: "{{ 'started' if item.value else 'stopped' }}"
      loop: "{{ dtnd_units | dict2items }}"

    - name: Wait for the node to respond (if it does not, see journalctl -u dtnd-node)
      ansible.builtin.command: /usr/local/bin/dtnd status --state /var/lib/dtnd --json
      register: dtnd_status
      until: dtnd_status.rc == 0
      retries: 30
      delay: 1
      changed_when: false
      when: dtnd_daemon | bool

  handlers:
    - name: Stop the services and reload the configuration
      ansible.builtin.shell: |
        systemctl daemon-reload
        systemctl stop dtnd-node dtnd-shaper
        xargs -r modprobe -a </etc/modules-load.d/dtnd-tcp.conf
        systemctl restart systemd-sysctl || echo 'kernel settings apply from the next boot' >&2
